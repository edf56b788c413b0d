"""accelerate launch recipes/evaluate.py CONFIG [key.path=value ...]"""

from open_llama.evaluate import main

if __name__ == "__main__":
    main()
