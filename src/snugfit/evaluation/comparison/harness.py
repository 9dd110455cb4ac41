"""snugfit's engine as a model of lm-eval: `lm_eval --model snugfit --model_args pretrained=MODEL`."""

import logging
import random
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from itertools import islice
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from snugfit.config.settings import Settings
from snugfit.data import Message
from snugfit.engine.api import Model, load
from snugfit.engine.sampler import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import AnswerText, Detokenizer
from snugfit.utils.errors import InputError
from snugfit.utils.progress import progress_bar

log = logging.getLogger(__name__)

_AT_A_TIME = 1024  # requests that wait in the scheduler
_DEFAULT_ANSWER = 256  # tokens, as in lm-eval's own back ends
_SAMPLING = {field.name for field in fields(SamplingParams)}
Pair = tuple[list[int], list[int]]  # a context and its continuation


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, pretrained: str | Model, progress: bool = True, **options: Any) -> None:
        """It takes the memory flags as keywords. lm-eval adds its batch size and device, whether given or not."""
        super().__init__()
        if {str(options.pop(name, 1)) for name in ("batch_size", "max_batch_size")} != {"1"}:
            log.warning("--batch_size is not needed: the engine batches up to max_num_seqs.")
        options.pop("trust_remote_code", None)  # lm-eval passes on what is meant for its data sets
        if options.get("device") == "cuda:0":
            del options["device"]
        if unknown := options.keys() - {field.name for field in fields(Settings)}:
            raise InputError(f"--model_args has no {min(unknown)}. Give pretrained=MODEL and snugfit's memory flags.")
        options = {"round_activations": True} | options
        self.model = pretrained if isinstance(pretrained, Model) else load(str(pretrained), **options)
        self.prompts, self.progress = self.model._prompts, progress
        self.tokenizer = self.prompts.tokenizer.backend
        self.special = self.tokenizer.get_added_vocab()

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
        """However long: lm-eval cuts what the context does not hold."""
        ids = self.prompts.tokenizer.unlimited_ids(string)
        return ids if add_special_tokens is False else self.prompts.tokenizer.started(ids)

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        continues = not add_generation_prompt
        return self.prompts.tokenizer.render(chat_history, add_generation_prompt, continue_final_message=continues)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results = self._likelihoods([(context, continuation) for _, context, continuation in requests])
        for (key, *_), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        cut = partial(get_rolling_token_windows, prefix_token=self.prefix_token_id, context_len=1)
        texts = [list(cut(self.tok_encode(r.args[0]), max_seq_len=self.model.max_model_len)) for r in requests]
        results = iter(self._likelihoods([make_disjoint_window(pair) for pairs in texts for pair in pairs]))
        return [sum(likelihood for likelihood, _ in islice(results, len(pairs))) for pairs in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        pieces: list[list[str]] = [[] for _ in requests]
        self._run(
            "Answering", (self._answering(own, *r.args) for r, own in zip(requests, pieces, strict=True)), len(pieces)
        )
        answers = ["".join(own) for own in pieces]
        if (empty := sum(not answer.strip() for answer in answers)) > len(answers) / 2:
            log.warning("%d of %d answers are empty. A chat model may need --apply-chat-template.", empty, len(answers))
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, answer)
        return answers

    def _likelihoods(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        results = [(0.0, True)] * len(pairs)

        def observe(index: int, tokens: list[int], start: int, logits: Tensor) -> None:
            targets = tokens[start + 1 : start + 1 + len(logits)]
            total = float(logits.log_softmax(1)[list(range(len(targets))), targets].sum())
            results[index] = results[index][0] + total, results[index][1] and logits.argmax(1).tolist() == targets

        def scoring(index: int, context: list[int], continuation: list[int]) -> Sequence:
            if len(continuation) > self.model.max_model_len:
                raise InputError(f"A task scores {len(continuation):,} tokens at once. Raise --max-model-len.")
            tokens = self._last(context + continuation, self.model.max_model_len + 1)
            sequence = Sequence(tokens[:-1], 0, observe=partial(observe, index, tokens))
            sequence.observed = len(tokens) - len(continuation) - 1  # so the context may come from the cache
            return sequence

        self._run("Scoring", (scoring(index, *pair) for index, pair in enumerate(pairs) if pair[1]), len(pairs))
        return results

    def _answering(self, pieces: list[str], context: str, stated: dict[str, Any]) -> Sequence:
        options = dict(normalize_gen_kwargs(stated, _DEFAULT_ANSWER))
        until, longest, _ = (options.pop(key) for key in ("until", "max_gen_toks", "do_sample"))
        if options.pop("num_beams", 1) != 1 or options.keys() - _SAMPLING:
            raise InputError(f"A task generates with {stated}, and snugfit has only {', '.join(sorted(_SAMPLING))}.")
        if longest >= self.model.max_model_len:
            raise InputError(f"A task's answers may have {longest:,} tokens. Raise --max-model-len above that.")
        tokens = self._last(self.tok_encode(context), self.model.max_model_len - longest)
        stop_tokens = self.prompts.stop_tokens | {self.special[stop] for stop in until if stop in self.special}
        rng = random.Random(random.random())  # lm-eval has seeded it
        sequence = Sequence(tokens, longest, SamplingParams(**options), stop_tokens, rng)
        text = AnswerText(Detokenizer(self.prompts.tokenizer.decode, tokens), until, stop_tokens)

        def ends_with(token: int) -> bool:
            pieces.append(text.add([token], is_last=token in stop_tokens or len(sequence.answer) == longest))
            return text.has_stopped

        sequence.ends_with = ends_with
        return sequence

    def _last(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) > count:
            self.prompts.tokenizer.note_once("cut", "Some prompts lose their start, as the context is too short.")
        return tokens[-count:]

    def _run(self, title: str, sequences: Iterable[Sequence], count: int) -> None:
        engine, waiting, submitted = self.prompts.engine, iter(sequences), 0

        def report() -> None:
            running = len(engine.scheduler.running)
            done = submitted - len(engine.scheduler.waiting) - running
            # The first to end took as long as their whole batch, and would make the time left far too long.
            update(f"{done:,}/{count:,}", (done + running / 2) / count if done >= running else 0)

        with progress_bar(title, self.progress) as update:
            while batch := list(islice(waiting, _AT_A_TIME)):
                submitted += len(batch)
                engine.complete(batch, report)
