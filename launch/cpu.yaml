# Several ranks on one machine, without GPUs:
#   accelerate launch --config_file launch/cpu.yaml --num_processes 2 ccl_dist/train.py CONFIG
compute_environment: LOCAL_MACHINE
# Not a mistake: MULTI_CPU needs mpirun, and without it quietly starts one process.
distributed_type: MULTI_GPU
gpu_ids: "-1,-1" # hides any GPU, so the ranks join over gloo
num_processes: 2
num_machines: 1
main_process_port: 0 # any free one
mixed_precision: "no"
