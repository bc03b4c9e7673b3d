# One rank for each GPU of this machine. Set --num_processes to their number:
#   accelerate launch --config_file launch/multi_gpu.yaml --num_processes 4 ccl_dist/train.py CONFIG
# Across machines they must agree on a port: add --num_machines, --machine_rank, --main_process_ip and --main_process_port.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_processes: 2
num_machines: 1
main_process_port: 0 # any free one
mixed_precision: "no" # leaves the choice to train.precision, whose default takes bf16 or fp16
