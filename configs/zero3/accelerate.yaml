compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8
num_machines: 1
machine_rank: 0
use_cpu: false
deepspeed_config:
  deepspeed_config_file: configs/zero3/deepspeed.json
  zero3_init_flag: true
