"""accelerate launch recipes/pretrain.py [CONFIG] [key.path=value ...]"""

from open_llama.pretrain import main

if __name__ == "__main__":
    main()
