"""Score a causal language model on each language of CONFIG, into OUTPUT_DIR/eval_results.json.

It scores the model that the run in OUTPUT_DIR has trained or, if there is no run, `model`. To score any other, such as
the run's base, add model=NAME_OR_FOLDER.
"""

from collections.abc import Sequence

from open_llama.command_line import parse_command_line
from open_llama.console import command


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command with `argv`, by default the process's arguments. A user's mistake exits with status 2."""
    with command():
        given = parse_command_line(argv, __doc__)
        # torch takes seconds to import, and `--help` needs none.
        from open_llama.training.standalone_scoring import evaluate

        evaluate(given.config, any(each.partition("=")[0].strip() == "model" for each in given.overrides))


if __name__ == "__main__":
    main()
