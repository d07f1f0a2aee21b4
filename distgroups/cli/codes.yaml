# What each finding's code means. `distgroups explain` prints this, and scripts/write_docs.py makes docs/codes.md of it.

- title: Comparing runs
  reported_by: compare and rehearse
  codes:
    gradient-scaled:
      cause: >-
        The gradient is the reference's times one factor, on all tensors or on some, such as the experts. Samples may
        be reweighted as well.
      remedy: >-
        The loss must be a mean over all the ranks and micro-batches of a step. DDP, FSDP and ZeRO average over the
        ranks, so a sum, or a loss that is divided by a constant or a global count, must be multiplied by their number.
    samples-reweighted:
      cause: >-
        The gradient is made of the right backward passes, but they count unequally, or one is dropped. The usual case
        is a mean of means over batches with uneven numbers of targets.
      remedy: >-
        Sum the loss, and divide by the number of targets in the whole step. Clip and clear the gradients once for each
        step, and not between its micro-batches.
    gradient-wrong:
      cause: >-
        The gradient differs in another way. It is also found where a loss rightly depends on its batch, as with
        BatchNorm, a router's balance or negatives within a rank.
      remedy: >-
        Start at the tensor that is named first. Between its module and the loss, look for a collective that autograd
        does not follow, or for a partial gradient that is never summed.
    clip-differs:
      cause: The gradients are equal before clipping, and not after it.
      remedy: Take the norm over all shards, after the ranks are reduced. Use the wrapper's own clipping.
    update-differs:
      cause: >-
        Equal gradients give other updates, or are stepped with another decay, betas, eps or momentum. An optimizer may
        see shards where it needs whole tensors, or have lost its state at a resume.
      remedy: Make the groups before wrapping, give such an optimizer whole tensors, and restore its state.
    schedule-differs:
      cause: The rates differ. A base rate that is scaled by the number of ranks, or by its root, is not counted.
      remedy: >-
        Step the scheduler once for each step of the optimizer, and restore its state at a resume. One that went
        through `accelerator.prepare` is stepped once for each rank. If the schedule is sized from the dataset and the
        number of ranks, it rightly differs: pass `--ignore schedule-differs`.
    start-differs:
      cause: The runs begin with other weights or buffers, or a resumed run begins at no step of the run that saved.
      remedy: Set the buffers that `to_empty()` leaves unset. Check that the checkpoint is loaded, and is whole.
    data-differs:
      cause: A step has other samples. Which rank takes which does not count.
      remedy: Restore the loader's position at a resume. Give two commands the same samples for each step.
    random-differs:
      cause: >-
        A resumed step draws from a generator in another state. It is a warning if the gradients do not depend on it.
      remedy: Save each rank's generators, and restore them after all else that draws from them.
    not-compared:
      cause: It cannot be told whether the runs are the same. The message gives the reason.
      remedy: Do what the message says. Where one process cannot run the job, compare two commands with `--against`.

- title: Training
  reported_by: watch and the framework callbacks
  codes:
    gradients-differ:
      cause: >-
        Replicas step on different gradients, so they will train apart. It is a warning if no wrapper manages them.
      remedy: >-
        Call the wrapper and not its `.module`. Cast the model before you wrap it. Run the last backward pass of each
        step outside `no_sync()`.
    gradients-discarded:
      cause: >-
        At every step, a backward pass is cleared before a step uses it, so its batch is wasted. That may be by
        `zero_grad`, by `p.grad = None`, or in place. It is a warning if that pass had no batch of its own.
      remedy: Clear the gradients once for each step, and not in each micro-batch.
    loss-undivided:
      cause: >-
        One line backpropagates several batches' mean losses for a step, and nothing divides the losses or the
        gradients. So the gradient grows with the accumulation. This is a warning.
      remedy: Divide each loss by the number of batches in its step.
    gradients-reused:
      cause: A step's gradients are still there at the next backward pass, so they pile up.
      remedy: Call `zero_grad` after each step.
    loss-summed:
      cause: >-
        Trainer gives the model the number of targets in the whole step, and takes the loss to be divided by it. This
        loss is a plain mean, as BERT's and T5's are. So the gradient is too large by the accumulation times the ranks.
      remedy: >-
        Pass a `compute_loss_func` that divides the summed loss by `num_items_in_batch`. Or set
        `trainer.model_accepts_loss_kwargs = False`, which gives a mean of the micro-batches' means.
    gradient-missing:
      cause: A trainable tensor has had no gradient on any rank. This is a warning.
      remedy: >-
        Freeze it if it is unused. Otherwise look for `detach()` or `no_grad()`, or pass `use_reentrant=False` to
        activation checkpointing.
    clip-local:
      cause: Under FSDP1, torch's `clip_grad_norm_` measures one rank's shard, so each rank scales by another factor.
      remedy: Call the wrapper's own `model.clip_grad_norm_`. Under FSDP2, torch's function is right.
    clip-empty:
      cause: >-
        Clipping reaches no gradient. It is a warning if DeepSpeed does clip, at another norm than the script asks for.
      remedy: >-
        Clip between the backward pass and the step, and pass `model.parameters()` anew each time. Under DeepSpeed, set
        `gradient_clipping` in its config.
    clip-scaled:
      cause: >-
        Gradients are clipped while `GradScaler`'s factor is still in them, and are divided by it afterwards. With the
        default scale, a bound of 1 leaves a norm of 1.5e-5.
      remedy: Call `scaler.unscale_(optimizer)` before clipping, or use `accelerator.clip_grad_norm_`.
    schedule-overrun:
      cause: >-
        A cosine schedule is stepped beyond its end, where the rate climbs back. accelerate steps a prepared scheduler
        once for each rank. It is named in the first steps if the run's length is known, and otherwise once the rate
        climbs. It is a warning if the schedule would not have fitted the run even when stepped once at a time: a
        `CosineAnnealingLR` may be meant to swing, and a run may be yet to end early.
      remedy: >-
        Make its length count every call of its `step()`: under accelerate, multiply it by `accelerator.num_processes`.
    update-lost:
      cause: >-
        A tensor has a gradient and a learning rate, and rounding keeps it where it was. Norm gains in pure bf16 are the
        usual case. This is a warning.
      remedy: Keep the weights in float32 and use autocast, or use an optimizer with master weights.
    not-training:
      cause: Steps or backward passes go by, and no weight learns. It is a warning where that may be meant.
      remedy: >-
        The message says which case it is. Turn gradient sync back on for each step's last backward pass, call the
        optimizer's `step`, build the optimizer from tensors that are not frozen, or look for NaN or 0 in the loss.
    decay-misfiled:
      cause: >-
        The script chooses what to decay by shape, as with `p.ndim < 2`. Under FSDP1 and `zero.Init` every tensor looks
        flat, so matrices get no weight decay. It is a warning if the script spares by name, such as `"bias"` and
        `"layer_norm.weight"`, and the model calls its norms something else, so that they decay with the matrices.
      remedy: Take the groups from a `dg.Plan` with `dg.recipes.no_decay()`, or choose the tensors by their modules' classes.
    data-skipped:
      cause: >-
        accelerate divides a loader among the ranks that its `DistributedSampler` has divided already. On two ranks,
        each epoch leaves out half of the samples.
      remedy: Give `prepare` a loader without a `DistributedSampler`, or keep that loader out of `prepare`.
    noise-repeated:
      cause: >-
        Data-parallel ranks draw the same noise or timesteps for their different samples. Dropout, a loader's
        augmentations and one draw for a whole batch do not count. This is a warning.
      remedy: Once the model is built, call `torch.manual_seed(seed + rank)`.
    write-lost:
      cause: >-
        A ZeRO-3 tensor is changed inside `GatheredParameters` without `modifier_rank`, as an EMA often is. The end of
        the block throws the change away. A change that the block itself runs or saves does not count.
      remedy: Pass `modifier_rank=0`, and make the change at least on that rank.
    save-incomplete:
      cause: >-
        The script writes a model or adapter file that is empty, or that holds placeholders or one rank's shards under
        whole tensors' names. A file with the rank in its name does not count. `distgroups digest` fails on such a
        file too, where its names and shapes show it.
      remedy: >-
        Gather the tensors with all ranks first: call `dg.save`, or save what `accelerator.get_state_dict(model)`
        returns. Under ZeRO-3, that and Trainer need `stage3_gather_16bit_weights_on_model_save`.
    data-repeated:
      cause: >-
        Data-parallel ranks get the same batches, so they all do one rank's work. It is a warning if only their inputs or
        only their losses show it.
      remedy: Give the loader a `DistributedSampler`, or draw each rank's batches with a seed of its own.
    epoch-repeated:
      cause: >-
        A shuffled epoch repeats the order of an earlier one. It is a warning if the dataset gives other batches all the
        same.
      remedy: Call `sampler.set_epoch(epoch)` before each epoch.
    sampler-seeds-differ:
      cause: Ranks shuffle differently before each takes its part, so they overlap and skip samples.
      remedy: Give `DistributedSampler` the same seed, and `set_epoch` the same number, on every rank.
    lr-zero:
      cause: >-
        The schedule has ended, and training has gone on for five steps at a learning rate of 0. It is a warning if that
        may be a pause, or if the rate has been 0 for ten steps from the start.
      remedy: >-
        Size the schedule for all of its steps. accelerate advances a prepared scheduler once for each rank, so multiply
        its length by their number, or use `dg.prepare`. If the rate never rose, call `scheduler.step()`.
    resume-incomplete:
      cause: >-
        A load passed over the optimizer's state that the checkpoint holds. It is a warning if just one of the optimizer
        and its schedule has resumed.
      remedy: >-
        Load both, as `dg.load` does. With `torch.distributed.checkpoint`, use `get_optimizer_state_dict` and
        `set_optimizer_state_dict`.
    job-failed:
      cause: The job raised an exception, exited with a status other than 0, or was killed. Later steps were not checked.
      remedy: Read the job's own output. An earlier finding may be the cause.
    nothing-watched:
      cause: No optimizer step was seen, so nothing was checked.
      remedy: >-
        Look for a missing `optimizer.step()`. Run the job with a Python that has distgroups, and without `-I`, `-E` or a
        reset `PYTHONPATH`. If the ranks are on other machines, wrap the command on each.

- title: Agreement between ranks
  reported_by: verify and watch
  codes:
    rank-absent:
      cause: Some ranks did not make the call within `timeout`.
      remedy: Call it on every rank, and not under `if rank == 0`. Look in those ranks' logs for a crash.
    rank-failed:
      cause: The check itself raised on some ranks, so nothing else was checked.
      remedy: Fix the error that the message quotes.
    ranks-differ-arguments:
      cause: Ranks asked for different checks.
      remedy: Pass the same arguments on every rank.
    ranks-differ-model:
      cause: >-
        Ranks built different models. They differ in layers, shapes, dtypes, ties, what is frozen, or the order of
        parameters or buffers. A wrapper would hang on that.
      remedy: Build the same model everywhere. For a pipeline, pass `layout=dg.Layout(stage=...)`.
    ranks-differ-plan:
      cause: An option, or the order of the groups, differs between ranks.
      remedy: Make the plan independent of the rank.
    ranks-differ-optimizer:
      cause: The optimizer's current options or its tensors differ between ranks.
      remedy: Build it alike, and step the scheduler alike, on every rank.
    stages-differ-groups:
      cause: >-
        The stages of a DeepSpeed pipeline have different numbers of optimizer groups. At ZeRO stage 1, and in fp16,
        DeepSpeed sums each group's gradient norm over all stages, so the first step would hang.
      remedy: >-
        Split the layers, or change the rules, so that every stage has as many groups. Or use bf16 at ZeRO stage 1 with
        `"data_types": {"grad_accum_dtype": "fp32"}`.
    replicas-differ:
      cause: >-
        Copies of a tensor that should be equal differ by a bit or more. It is a warning until a wrapper or an
        optimizer's step has had the model.
      remedy: Seed or load alike on every rank. If they should differ, pass `layout=dg.Layout(local=...)`.
    gradient-unreduced:
      cause: DDP or FSDP leaves out a trainable tensor, so its copies will drift apart. This is a warning.
      remedy: Wrap it, freeze it, or declare it local in a `dg.Layout`.
    state-differs:
      cause: >-
        A tensor's optimizer state is missing, or is at another step, on some ranks. On a draw, the finding names the
        ranks that are behind.
      remedy: Look for a reset, a load or a skipped step on those ranks.
    state-uneven:
      cause: Under FSDP1, ranks that have no tensor in common are at different optimizer steps. This is a warning.
      remedy: Look for a reset, a load or a skipped step on those ranks.
    shared-values-differ:
      cause: The copies of a tensor that is tied across pipeline stages hold different values.
      remedy: Broadcast one copy at the start, and sum their gradients at each step.
    shared-options-differ:
      cause: The copies of a tensor that is tied across pipeline stages have different optimizer options.
      remedy: Give them the same options.

- title: The model
  reported_by: verify and watch
  codes:
    catalog-stale:
      cause: The model changed after it was cataloged.
      remedy: Take the catalog after the last change, such as resizing, applying PEFT or freezing.
    tie-broken:
      cause: Tensors that were tied are now separate, even if they are still equal. They will train apart.
      remedy: Call `dg.retie`, or use `dg.materialize` in place of `to_empty`.
    tie-split:
      cause: >-
        A tie spans two FSDP units or was split by tensor parallelism. Or it was made after `fully_shard`, with
        unequal shards or after the first forward pass.
      remedy: Keep the tied modules in one unit. With tensor parallelism, tie them again after parallelizing.
    rows-misordered:
      cause: >-
        FSDP2 shards the dimension that tensor parallelism has interleaved, as with transformers' `packed_colwise` under
        `fsdp_size`. torch's placements then misdescribe the shards, so `from_pretrained` loads the rows in the wrong order.
      remedy: >-
        Use `colwise_gather_output` for that layer, or leave out FSDP. `dg.load`, `dg.save` and `dg.gather` have the right
        order, so a job that uses only those can ignore the code.
    tie-declared:
      cause: The transformers config declares a tie that the model lacks.
      remedy: Call `tie_weights()`, pass `ensure_weight_tying=True` to PEFT, or correct the config.
    memory-shared:
      cause: Two parameters overlap in memory, and are not one object. Each gets a step of its own.
      remedy: Tie the objects, or clone one.
    on-meta:
      cause: Tensors are on the meta device, and have no memory yet.
      remedy: Call `dg.materialize`. Until then, pass `values=False` to `verify`.
    buffer-unset:
      cause: >-
        A non-persistent buffer is still as `dg.materialize` left it. That cannot be told of boolean and unsigned
        buffers.
      remedy: Initialize it yourself. No checkpoint holds it.
    not-finite:
      cause: >-
        A weight, a master weight or a moment holds NaN. It is a warning for inf, for NaN in a persistent buffer, and for
        what `dg.materialize` left before the first step.
      remedy: Go back to a checkpoint. If training has not begun, load or initialize the tensor.
    master-differs:
      cause: Weights were written after `deepspeed.initialize`. Its master weights will undo that at the next step.
      remedy: Write with `dg.load` or `dg.update`, or before `deepspeed.initialize`.
    loss-scale-unapplied:
      cause: >-
        In fp16 at stage 0, DeepSpeed 0.20 divides the gradients by a loss scale that it never multiplies the loss by.
        They are too small by that factor.
      remedy: Use bf16, or stage 1.

- title: The optimizer
  reported_by: verify and watch
  codes:
    param-missing:
      cause: A trainable tensor is in no group, so it never trains.
      remedy: Build the optimizer from `plan.groups`, or freeze the tensor.
    param-duplicated:
      cause: A tensor is in two groups or two optimizers, so it is stepped twice.
      remedy: Build the optimizer from `plan.groups`.
    param-excluded:
      cause: A tensor that the plan excludes is in the optimizer.
      remedy: Build the optimizer from `plan.groups`.
    param-foreign:
      cause: The optimizer also holds a tensor from outside the model, such as a loss's own. This is a warning.
      remedy: Make the loss a submodule, or reduce that tensor's gradient yourself.
    excluded-gradient:
      cause: A tensor that the plan excludes holds a gradient, which piles up. This is a warning.
      remedy: Freeze it, or call `model.zero_grad()`.
    optimizer-stale:
      cause: The optimizer holds tensors that the model has since replaced, so its steps change nothing.
      remedy: Build it after `fully_shard` and after `to_empty`.
    optimizer-unsuited:
      cause: The optimizer needs whole matrices and is given shards. Or it is fused, and a group mixes kinds of tensor.
      remedy: Use `dg.WholeTensorOptimizer` for the first, and the groups of `plan.groups` for the second.
    muon-choice:
      cause: >-
        DeepSpeed's own Muon chooses tensors by name, and has chosen others than the plan. It is a warning if the plan
        has no Muon, and its choice is not the hidden matrices.
      remedy: Remove the config's optimizer block, and use `dg.recipes.muon()` with `dg.WholeTensorOptimizer`.
    wrong-group:
      cause: The backend steps a tensor with another group, or another optimizer, than the plan gives it.
      remedy: Build the optimizer from `plan.groups`.
    option-differs:
      cause: Weight decay, or another option, is not the plan's.
      remedy: Look for a config block, a scheduler or a loaded state that overwrites it.
    option-scheduled:
      cause: Decay, momentum or betas have moved as a schedule would move them. This is a warning.
      remedy: If you have such a schedule, ignore this code.
    option-unused:
      cause: No optimizer knows one of the plan's options. This is a warning.
      remedy: Check its spelling.

- title: Learning rates
  reported_by: verify and watch
  codes:
    lr-invalid:
      cause: A learning rate is negative or not finite.
      remedy: Look for a schedule that has run past its end.
    lr-flattened:
      cause: Groups that should have different learning rates all have one.
      remedy: Use a scheduler that multiplies each group's rate, or give it a list with a value for each group.
    lr-differs:
      cause: The learning rates have left the planned ratios. A factor that is common to all groups is fine, even 0.
      remedy: Change them only by a common factor.
    lr-bent:
      cause: A schedule bends or flattens the planned ratios, perhaps on purpose. This is a warning.
      remedy: Give it a value for each group, or a floor that is a fraction of each rate.
    lr-scaled:
      cause: The schedule starts from the plan's rates times a factor, which the message gives. This is a warning.
      remedy: Look for another `lr` in the optimizer, the scheduler or the checkpoint.
    lr-default:
      cause: >-
        transformers measures `min_lr` and `lr_end` against `optimizer.defaults["lr"]`, which is not the plan's. This is
        a warning.
      remedy: Pass `lr=` to the optimizer too.

- title: Config files
  reported_by: check, prepare and prepare_trainer
  codes:
    config-unknown-key:
      cause: >-
        The installed DeepSpeed or accelerate does not read a key. It is a warning if the key is ignored and does not
        look like a typo of one that the file lacks.
      remedy: Use the near miss that the message names, or remove the key.
    config-unknown-type:
      cause: >-
        DeepSpeed has no optimizer or scheduler of that type. A block without a type is a warning, unless there is a
        plan.
      remedy: Use the near miss that the message names.
    config-rejected:
      cause: >-
        DeepSpeed or accelerate raises on the file. It is a warning if that may be due to this machine's accelerator, or
        if DeepSpeed alone could read it.
      remedy: Fix the error that the message quotes.
    config-value:
      cause: A value is missing or out of range, or a number is in quotes.
      remedy: Write what the message asks for.
    config-auto:
      cause: >-
        Nothing fills in an `"auto"`. With `--bare`, nothing fills in any. It is a warning without a plan if DeepSpeed
        alone would take its default.
      remedy: Write a value.
    config-batch:
      cause: The batch sizes do not multiply out. It is a warning if the file has none.
      remedy: Give the micro-batch size and the accumulation, and leave `train_batch_size` out.
    config-implicit-clipping:
      cause: The file has no `gradient_clipping`, so DeepSpeed clips at 1.0. This is a warning.
      remedy: Write 0, or the norm that you want.
    config-no-effect:
      cause: A setting does nothing at this ZeRO stage, or under this backend. This is a warning.
      remedy: Remove it, or change the stage or the backend.
    config-conflict:
      cause: >-
        Two settings contradict each other, or accelerate refuses one beside a DeepSpeed file. A number of processes
        that would not all start is a warning without a plan.
      remedy: Keep one of the settings that the message names.
    config-file:
      cause: >-
        The DeepSpeed file that the config names is not there. It is a warning if it is found from the config's folder or
        from one above.
      remedy: Launch from that folder, or correct the path.
    config-flat-params:
      cause: >-
        Under FSDP1, `fsdp_use_orig_params` is false. That merges the tensors, so they cannot be grouped. Only a check
        with a plan says this.
      remedy: Set it to true.
    config-wrap-class:
      cause: >-
        The model has no module of a class that the config says to wrap. It is a warning if the class may be one without
        parameters.
      remedy: Name the class of one of its blocks.
    config-splits-tie:
      cause: A class to wrap would split a tie. This is a warning, since `prepare` and `prepare_trainer` wrap around it.
      remedy: Leave the class out.
    config-outranked:
      cause: A block's number is not the plan's. This is a warning.
      remedy: Write `"auto"`, or change the plan.
    config-optimizer-block:
      cause: >-
        The optimizer block's type makes its own groups, or needs whole tensors. With `--bare`, any other optimizer
        block gets a warning. Only a check with a plan says this.
      remedy: Choose another type. With `deepspeed.initialize` alone, pass `model_parameters=plan.groups(model)`.
    config-unsuited:
      cause: The plan has Muon, and the optimizer block names another optimizer.
      remedy: Remove the block, and pass `prepare` an optimizer for each label.
    config-muon-choice:
      cause: >-
        The block's Muon would choose other tensors than the plan. It is a warning if the plan has no Muon, and its
        choice is not the hidden matrices.
      remedy: Remove the block, and pass `prepare` an optimizer for each label.
    config-flattens-lr:
      cause: >-
        A scheduler block's list of rates does not follow the plan. With `--bare`, one rate for all groups counts too.
      remedy: Write a rate for each group, or use `WarmupCosineLR`.
