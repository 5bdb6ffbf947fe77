"""One rank of a job: ``torchrun --nproc-per-node 2 -m torchtitan.stagewise.train [--section.key value ...]``."""

from torchtitan.stagewise.launch.rank_main import main

if __name__ == "__main__":
    main()
