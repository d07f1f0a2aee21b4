"""Read one optimizer's tensors just before a step, and add to its history how they have moved."""

from __future__ import annotations

import torch

from distgroups.backends import LiveModel, OptimizerAdapter, OptimizerParam
from distgroups.sharding.checksum import scan
from distgroups.sharding.pieces import Piece
from distgroups.verification.job import Job
from distgroups.verification.training import samples
from distgroups.verification.training.history import History
from distgroups.verification.training.look import Look, Trained
from distgroups.verification.training.movement import Seen, WholeReading
from distgroups.verification.training.peers import Peers
from distgroups.verification.training.recorder import Recorder

_BLOCK_ELEMENTS = 1 << 22

Tensors = dict[str, torch.Tensor]  # by name


def take_look(job: Job, history: History, recorder: Recorder, peers: Peers) -> Look:
    optimizer = next(one for one in job.optimizers if one.group_owner is history.optimizer())
    trained = {}
    for name, held in job.named_params(optimizer):
        if held.param.requires_grad and name in job.pieces:
            one = _trained(job, optimizer, peers, name, held)
            if one is not None:
                trained[name] = one
    look = Look(optimizer, history, recorder, peers, trained)
    _record_movement(job.live, look)
    return look


def _trained(job: Job, optimizer: OptimizerAdapter, peers: Peers, name: str, held: OptimizerParam) -> Trained | None:
    """None if this rank steps no part of it."""
    is_swapped_out = held.has_master and optimizer.why_state_unreadable() is not None
    stepped = held.stepped_piece() if held.has_master and not is_swapped_out else job.live.piece(held.param)
    if stepped.region.numel == 0:
        return None
    adapter = job.live.adapter(held.param)
    is_hidden = is_swapped_out or adapter.gradient_needs_collective(held.param)
    gradient = None if is_hidden else adapter.gradient(held.param)
    if gradient is None and held.param.grad is not None:  # as FSDP1 has it under no_sync()
        is_hidden = True
    copies = len(peers.ranks if stepped.replicas is None else peers.ranks & stepped.replicas)
    share = stepped.region.numel / job.catalog[name].numel / copies
    if name in job.rank_specific_names:
        share = 1 / len(peers.ranks)
    return Trained(held, stepped, gradient, is_hidden, share)


def _record_movement(live: LiveModel, look: Look) -> None:
    size = samples.sample_size(len(look.trained))
    gradients = {name: one.gradient.data for name, one in look.trained.items() if one.gradient is not None}
    weight_samples = samples.to_host(
        {name: samples.sample(one.stepped.data, size) for name, one in look.trained.items()}
    )
    gradient_samples = samples.to_host({name: samples.sample(data, size) for name, data in gradients.items()})
    with_gradient = _names_with_gradient(live, look, gradients, gradient_samples)
    rates = [look.optimizer.options(index).get("lr") for index in range(len(look.optimizer.param_groups))]
    seen = {}
    for name, one in look.trained.items():
        has_gradient = one.is_gradient_hidden or name in with_gradient
        rate = float(rates[one.held.group_index] or 0.0)
        seen[name] = Seen(weight_samples[name], gradient_samples.get(name), has_gradient, rate)
    history = look.history
    whole = _read_whole(look, gradients, gradient_samples)
    history.movement.add(seen, whole, history.passes_since_step > 0, bool(history.skipped_last_step))


def _read_whole(look: Look, gradients: Tensors, sampled: Tensors) -> WholeReading:
    checksums = None
    if look.history.movement.steps_at_rest:
        checksums = tuple(one.checksum for one in scan(one.stepped for one in look.trained.values()))
    are_readable = bool(gradients) and not any(one.is_gradient_hidden for one in look.trained.values())
    seem_zero = are_readable and not any(values.any() for values in sampled.values())
    params = look.history.params()
    is_all_frozen = bool(params) and not any(param.requires_grad or param.grad is not None for param in params)
    return WholeReading(checksums, seem_zero and not _names_not_zero(gradients), is_all_frozen)


def _names_with_gradient(live: LiveModel, look: Look, gradients: Tensors, sampled: Tensors) -> set[str]:
    """Where zeros may stand for no gradient, one that has never been seen to be anything else is read whole."""
    names = set()
    in_doubt = {}
    for name, gradient in gradients.items():
        param = look.trained[name].held.param
        if not live.handling(param).fills_missing_gradients or sampled[name].any():
            names.add(name)
        elif not look.history.movement.looks_with_gradient[name]:
            in_doubt[name] = gradient
    return names | _names_not_zero(in_doubt)


def _names_not_zero(tensors: Tensors) -> set[str]:
    answers = {}
    for name, tensor in tensors.items():
        blocks = Piece.whole(tensor.coalesce().values() if tensor.is_sparse else tensor).blocks(_BLOCK_ELEMENTS)
        answers[name] = torch.stack([block.data.any() for block in blocks]).any().reshape(1)
    return {name for name, answer in samples.to_host(answers).items() if answer}
