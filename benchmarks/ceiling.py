"""Checkpoints' KL beside their greedy answers, from which verification's ceiling is set."""

import argparse
from pathlib import Path

import snugfit
from common import describe_machine, print_table
from snugfit.engine.loading import open_meta_model
from snugfit.evaluation.verification.answers import QUESTIONS, Workspace, greedy_answers
from snugfit.utils.progress import silent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="MODEL")
    parser.add_argument("made", metavar="OUT", type=Path, nargs="+", help="outputs of compress")
    args = parser.parse_args()

    rows = []
    for folder in args.made:
        verdict = snugfit.verify(folder, against=args.source, progress=False)
        # These are generated here, because verification skips them for a model that has already failed.
        answers = greedy_answers(open_meta_model(folder), list(QUESTIONS), Workspace.of_this_machine(), silent)
        for answer in answers:
            print(f"{folder.name}: {answer.question} {answer.text[:160]!r}", flush=True)
        ended = sum(answer.ends for answer in answers)
        loops = sum(answer.loops for answer in answers)
        outcome = "passed" if verdict.passed else verdict.problems[0]
        rows.append([folder.name, f"{verdict.kl:.3g}", str(ended), str(loops), outcome])
    print(describe_machine())
    print_table(["checkpoint", "KL", "answers that end", "that loop", "verdict"], rows)


if __name__ == "__main__":
    main()
