from keblm_ray.cli import main

main()
