# For `accelerate launch --config_file`: FSDP 2 on the eight GPUs of one machine.
# For more machines, add --num_machines, --num_processes, --machine_rank and --main_process_ip to that command.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
