from ccl_dist.cli import main

main()
