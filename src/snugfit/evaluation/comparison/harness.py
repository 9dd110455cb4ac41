"""snugfit's engine as a model of lm-eval: `lm_eval --model snugfit --model_args pretrained=MODEL`."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from snugfit.config.settings import Settings
from snugfit.data import Message
from snugfit.engine.api import Model, load
from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import AnswerText, Detokenizer
from snugfit.utils.errors import InputError
from snugfit.utils.progress import progress_bar

log = logging.getLogger(__name__)

_MAX_SUBMITTED = 1024  # requests that are in the scheduler at one time
_DEFAULT_MAX_TOKENS = 256  # as in lm-eval's own back ends
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}


@dataclass
class _Likelihood:
    """The log-probability of a continuation, which is summed as prefill reaches its tokens."""

    context: list[int]
    continuation: list[int]
    logprob: float = 0.0
    is_greedy: bool = True  # whether greedy decoding would have written it

    def add(self, logits: Tensor, targets: list[int]) -> None:
        rows = list(range(len(targets)))
        self.logprob += float(logits.log_softmax(1)[rows, targets].sum())
        self.is_greedy = self.is_greedy and logits.argmax(1).tolist() == targets


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, pretrained: str | Model, progress: bool = True, **options: Any) -> None:
        """`options` are the memory flags as keywords, with those that lm-eval passes to every model."""
        super().__init__()
        options = _load_options(options)
        self.model = pretrained if isinstance(pretrained, Model) else load(str(pretrained), **options)
        self.progress = progress
        self.processor = self.model._prompts
        self.tokenizer = self.processor.tokenizer.backend
        self.added_tokens = self.tokenizer.get_added_vocab()

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Takes a text of any length, since prompts are truncated to the context later."""
        tokenizer = self.processor.tokenizer
        ids = tokenizer.unlimited_ids(string)
        return ids if add_special_tokens is False else tokenizer.with_bos(ids)

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        tokenizer = self.processor.tokenizer
        return tokenizer.render(chat_history, add_generation_prompt, continue_final_message=not add_generation_prompt)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        likelihoods = [_Likelihood(context, continuation) for _, context, continuation in requests]
        self._score(likelihoods)
        results = [(likelihood.logprob, likelihood.is_greedy) for likelihood in likelihoods]
        for (cache_key, *_), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", cache_key, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows_by_text = [self._rolling_windows(request.args[0]) for request in requests]
        self._score([window for windows in windows_by_text for window in windows])
        return [sum(window.logprob for window in windows) for windows in windows_by_text]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        outputs: list[list[str]] = [[] for _ in requests]
        pairs = zip(requests, outputs, strict=True)
        sequences = (self._generation_sequence(pieces, *request.args) for request, pieces in pairs)
        self._run("Answering", sequences, len(requests))

        answers = ["".join(pieces) for pieces in outputs]
        empty = sum(not answer.strip() for answer in answers)
        if empty > len(answers) / 2:
            log.warning("%d of %d answers are empty. A chat model may need --apply-chat-template.", empty, len(answers))
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, answer)
        return answers

    def _rolling_windows(self, text: str) -> list[_Likelihood]:
        windows = get_rolling_token_windows(
            self.tok_encode(text),
            prefix_token=self.prefix_token_id,
            max_seq_len=self.model.max_model_len,
            context_len=1,
        )
        return [_Likelihood(*make_disjoint_window(window)) for window in windows]

    def _score(self, likelihoods: list[_Likelihood]) -> None:
        sequences = (self._scoring_sequence(likelihood) for likelihood in likelihoods if likelihood.continuation)
        self._run("Scoring", sequences, len(likelihoods))

    def _scoring_sequence(self, likelihood: _Likelihood) -> Sequence:
        """A sequence that generates nothing, and adds its prefill's logits to `likelihood`."""
        continuation = likelihood.continuation
        if len(continuation) > self.model.max_model_len:
            raise InputError(f"A task scores {len(continuation):,} tokens at once. Raise --max-model-len.")
        tokens = self._truncate_left(likelihood.context + continuation, self.model.max_model_len + 1)

        def observe(start: int, logits: Tensor) -> None:
            likelihood.add(logits, targets=tokens[start + 1 : start + 1 + len(logits)])

        sequence = Sequence(tokens[:-1], max_tokens=0, on_prompt_logits=observe)
        sequence.num_observed_tokens = (
            len(tokens) - len(continuation) - 1
        )  # so the context may come from the prefix cache
        return sequence

    def _generation_sequence(self, pieces: list[str], context: str, gen_kwargs: dict[str, Any]) -> Sequence:
        """A sequence that appends its text to `pieces` as it is generated."""
        options = dict(normalize_gen_kwargs(gen_kwargs, _DEFAULT_MAX_TOKENS))
        stops = options.pop("until")
        max_tokens = options.pop("max_gen_toks")
        del options["do_sample"]  # the temperature says the same
        if options.pop("num_beams", 1) != 1 or options.keys() - _SAMPLING_FIELDS:
            supported = ", ".join(sorted(_SAMPLING_FIELDS))
            raise InputError(f"A task generates with {gen_kwargs}, and snugfit has only {supported}.")
        if max_tokens >= self.model.max_model_len:
            raise InputError(f"A task's answers may have {max_tokens:,} tokens. Raise --max-model-len above that.")

        tokens = self._truncate_left(self.tok_encode(context), self.model.max_model_len - max_tokens)
        added_stop_tokens = {self.added_tokens[stop] for stop in stops if stop in self.added_tokens}
        stop_tokens = self.processor.stop_tokens | added_stop_tokens
        rng = random.Random(random.random())  # the global generator is seeded before tasks run
        sequence = Sequence(tokens, max_tokens, SamplingParams(**options), stop_tokens, rng)
        detokenizer = Detokenizer(self.processor.tokenizer.decode, tokens)
        text = AnswerText(detokenizer, stops, stop_tokens)

        def ends_with(token: int) -> bool:
            is_last = token in stop_tokens or len(sequence.answer) == max_tokens
            pieces.extend(part.text for part in text.add([token], is_last=is_last))
            return text.has_stopped

        sequence.ends_with = ends_with
        return sequence

    def _truncate_left(self, tokens: list[int], max_length: int) -> list[int]:
        if len(tokens) > max_length:
            note = "Some prompts lose their start, as the context is too short."
            self.processor.tokenizer.note_once("truncated", note)
        return tokens[-max_length:]

    def _run(self, title: str, sequences: Iterator[Sequence], total: int) -> None:
        engine = self.processor.engine
        submitted = 0

        def show_progress() -> None:
            running = len(engine.scheduler.running)
            done = submitted - len(engine.scheduler.waiting) - running
            # The first to end took as long as their whole batch, and would make the time left far too long.
            fraction = (done + running / 2) / total if done >= running else 0
            update(f"{done:,}/{total:,}", fraction)

        with progress_bar(title, self.progress) as update:
            while batch := list(islice(sequences, _MAX_SUBMITTED)):
                submitted += len(batch)
                engine.complete(batch, show_progress)


def _load_options(model_args: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `load`. lm-eval adds a batch size and a device, whether or not the user gave them."""
    options = dict(model_args)
    batch_sizes = {str(options.pop(name, 1)) for name in ("batch_size", "max_batch_size")}
    if batch_sizes != {"1"}:
        log.warning("--batch_size is not needed: the engine batches up to max_num_seqs.")
    options.pop("trust_remote_code", None)  # lm-eval passes on what is meant for its data sets
    if options.get("device") == "cuda:0":
        del options["device"]
    unknown = options.keys() - {field.name for field in fields(Settings)}
    if unknown:
        raise InputError(f"--model_args has no {min(unknown)}. Give pretrained=MODEL and snugfit's memory flags.")
    return {"round_activations": True} | options
