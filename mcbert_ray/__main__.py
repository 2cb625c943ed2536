from mcbert_ray.cli import main

main()
