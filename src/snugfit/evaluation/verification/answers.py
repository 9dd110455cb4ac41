"""A few greedy answers beside the source's. A mean KL does not show a model that loops, or that never stops."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.architectures.meta_model import MetaModel
from snugfit.config.engine_config import DeviceConfig, EngineConfig, ModelConfig, SchedulerConfig, default_disk_folder
from snugfit.data import Message
from snugfit.distributed.group import ProcessGroup
from snugfit.engine.core import Engine
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.evaluation.verification.findings import Findings
from snugfit.model.generation_config import declared_stop_tokens
from snugfit.model.tokenizer import Tokenizer
from snugfit.planner.budgets import Budget
from snugfit.planner.costs import KVCacheSize
from snugfit.planner.counting import built_inventory
from snugfit.planner.inventory import Inventory
from snugfit.planner.planner import Placement, Planner
from snugfit.utils.errors import InputError
from snugfit.utils.machine import available_memory, free_disk, resident_memory, return_freed_memory
from snugfit.utils.progress import ProgressCallback

MAX_TOKENS = 160
_MIN_CACHE_TOKENS = 384  # with a KV cache this small, the questions run one after another
_NGRAM = 4
_MAX_REPEATED = 0.5  # an answer loops if more than this fraction of its n-grams are repeats
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
QUESTIONS = (
    "What is the capital of Italy?",
    "Which planet is nearest to the Sun? Answer briefly.",
    "What is 12 plus 30?",
    "Translate 'good morning' into French.",
    "Name three kinds of fruit.",
    "Who wrote Romeo and Juliet?",
    "Say in one sentence why ice floats.",
    "Hello! How are you today?",
)


@dataclass(frozen=True)
class Workspace:
    """What the engine may use. Weights that the memory does not hold are mapped from a file in the folder."""

    memory: int  # of the whole process
    folder: Path

    @classmethod
    def of_this_machine(cls) -> "Workspace":
        return cls(resident_memory() + available_memory(), default_disk_folder())


@dataclass(frozen=True)
class GreedyAnswer:
    question: str
    text: str
    tokens: int
    ends: bool
    loops: bool

    @property
    def is_endless(self) -> bool:
        """Whether it ran to MAX_TOKENS. A shorter answer without an end token was truncated by the context."""
        return not self.ends and self.tokens >= MAX_TOKENS

    def is_worse_than(self, source: "GreedyAnswer") -> bool:
        if self.loops and not source.loops:
            return True
        return self.is_endless and source.ends and source.tokens <= MAX_TOKENS // 2


def compare_answers(
    model: MetaModel, source: MetaModel, workspace: Workspace, update: ProgressCallback, findings: Findings
) -> tuple[list[GreedyAnswer], list[GreedyAnswer]]:
    """Returns the model's answers, and those that are worse than the source's. A few worse ones count as noise."""
    answers = greedy_answers(model, list(QUESTIONS), workspace, update, findings)
    suspects = {answer.question: answer for answer in answers if answer.loops or answer.is_endless}
    if not _are_many(list(suspects.values())):  # the source is several times larger, so it is not run for nothing
        return answers, []
    references = greedy_answers(source, list(suspects), workspace, update, findings)
    worse = []
    for reference in references:
        suspect = suspects[reference.question]
        if suspect.is_worse_than(reference):
            worse.append(suspect)
    if not _are_many(worse):
        return answers, []
    return answers, worse


def greedy_answers(
    meta_model: MetaModel,
    questions: list[str],
    workspace: Workspace,
    update: ProgressCallback,
    findings: Findings | None = None,
) -> list[GreedyAnswer]:
    """Asks with the model's own tokenizer, template and end tokens. A question that cannot be asked is left out."""
    findings = findings or Findings()
    sequences = _sequences(meta_model, questions, findings)
    return_freed_memory()  # the tokenizer may have taken as much as the engine will
    if not sequences:
        return []
    _generate(meta_model, list(sequences.values()), workspace, update)
    return_freed_memory()
    tokenizer = Tokenizer(meta_model)
    answers = [
        GreedyAnswer(
            question=question,
            text=tokenizer.decode(sequence.answer),
            tokens=len(sequence.answer),
            ends=sequence.finish_reason == "stop",
            loops=sequence.finish_reason != "stop" and is_loop(sequence.answer),
        )
        for question, sequence in sequences.items()
    ]
    if any(not answer.ends and not answer.is_endless for answer in answers):
        findings.warn_once("The context cut some greedy answers short, so those were not judged for an end token.")
    return answers


def answering_placement(inventory: Inventory, budget: Budget, folder: Path, longest: int = 0) -> Placement:
    """Places the model on the CPU, without the vision encoder or the tokenizer.

    `longest` is the number of tokens in the longest question with its answer.
    """
    spec = replace(inventory.spec, vision=None)
    inventory = replace(inventory, spec=spec, vision_encoder=None, tokenizer_bytes=0)
    config = EngineConfig(
        model=ModelConfig(round_activations=True),
        device=DeviceConfig(disk=True, disk_folder=folder),
        scheduler=SchedulerConfig(max_num_seqs=len(QUESTIONS)),
    )
    planner = Planner.of(inventory, config, [budget])
    context = min(max(longest, _MIN_CACHE_TOKENS), spec.max_model_len)
    cache_sizes = [KVCacheSize(context, count) for count in range(1, len(QUESTIONS) + 1)]
    return planner.largest(cache_sizes, may_offload=True) or planner.at(cache_sizes[0], may_offload=True)


def is_loop(tokens: list[int]) -> bool:
    ngrams = [tuple(tokens[start : start + _NGRAM]) for start in range(len(tokens) - _NGRAM + 1)]
    return len(ngrams) - len(set(ngrams)) > _MAX_REPEATED * len(ngrams)


def _generate(meta_model: MetaModel, sequences: list[Sequence], workspace: Workspace, update: ProgressCallback) -> None:
    def show_progress() -> None:
        update("answers", max(len(sequence.answer) for sequence in sequences) / MAX_TOKENS)

    budget = Budget(gpus={}, cpu=workspace.memory, disk=free_disk(workspace.folder), resident=resident_memory())
    longest = max(sequence.num_prompt_tokens + sequence.max_tokens for sequence in sequences)
    placement = answering_placement(built_inventory(meta_model), budget, workspace.folder, longest)
    with ExitStack() as exit_stack:
        runner = ModelRunner(meta_model, placement, ProcessGroup(), exit_stack)
        engine = Engine(runner, placement.config)
        engine.complete(sequences, show_progress)


def _sequences(meta_model: MetaModel, questions: list[str], findings: Findings) -> dict[str, Sequence]:
    """A sequence for each question whose prompt leaves some of the context for an answer."""
    tokenizer = Tokenizer(meta_model)
    stop_tokens = declared_stop_tokens(meta_model, tokenizer)
    context = meta_model.max_model_len
    sequences = {}
    reason = ""
    for question in questions:
        try:
            prompt = tokenizer.encode(_prompt(tokenizer, question, findings))
        except InputError:
            reason = "the tokenizer gives ids that the model does not have"
            continue
        tokens_left = context - len(prompt)
        if tokens_left > 0:
            max_tokens = min(tokens_left, MAX_TOKENS)
            sequences[question] = Sequence(prompt, max_tokens, SamplingParams(temperature=0.0), stop_tokens)
        else:
            reason = f"the prompts fill the context of {context} tokens"
    dropped = len(questions) - len(sequences)
    if not sequences:
        findings.warn_once(f"No greedy answers were compared: {reason}.")
    elif dropped:
        findings.warn_once(f"{dropped} of {len(questions)} questions for greedy answers were not asked: {reason}.")
    return sequences


def _prompt(tokenizer: Tokenizer, question: str, findings: Findings) -> str:
    plain = f"Question: {question}\nAnswer:"
    if not tokenizer.has_template:
        return plain
    prompt = _chat_prompt(tokenizer, question, history=[])
    if prompt:
        return prompt
    prompt = _chat_prompt(tokenizer, question, history=[_SYSTEM])
    if prompt:
        findings.warn_once("The chat template takes no question alone, so greedy answers follow a system turn.")
        return prompt
    findings.warn_once("The chat template writes no prompt for a question, so greedy answers follow plain text.")
    return plain


def _chat_prompt(tokenizer: Tokenizer, question: str, history: list[Message]) -> str | None:
    """Returns None if the template raises, or leaves the question out."""
    messages = [*history, {"role": "user", "content": question}]
    try:
        prompt = tokenizer.render(messages, True, enable_thinking=False)
    except InputError:
        return None
    # The question is looked for word by word, since a template may escape the punctuation.
    return prompt if all(word in prompt for word in re.findall(r"\w+", question)) else None


def _are_many(answers: list[GreedyAnswer]) -> bool:
    return 2 * len(answers) >= len(QUESTIONS)
