"""A tokenizer as GGUF holds it."""

from dataclasses import dataclass, field

import gguf
from gguf import TokenType

SPM = "llama"
BPE = "gpt2"


@dataclass(frozen=True)
class Vocabulary:
    model: str  # SPM or BPE
    tokens: list[str]
    types: list[TokenType]
    pre: str = "default"
    scores: list[float] = field(default_factory=list)  # SPM only
    merges: list[str] = field(default_factory=list)  # BPE only
    add_space_prefix: bool = False
    add_bos: bool = False
    add_eos: bool = False
    special_ids: dict[str, int] = field(default_factory=dict)  # by GGUF's roles: bos, eos, eot, eom, unk and pad
    chat_templates: dict[str, str] = field(default_factory=dict)
    name: str = ""  # llama.cpp takes Phi-3's rstrip from the model's name

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        if self.name:
            writer.add_name(self.name)
        writer.add_tokenizer_model(self.model)
        writer.add_tokenizer_pre(self.pre)
        writer.add_token_list(self.tokens)
        writer.add_token_types([int(kind) for kind in self.types])
        if self.model == SPM:
            writer.add_token_scores(self.scores)
        else:
            writer.add_token_merges(self.merges)
        writer.add_add_space_prefix(self.add_space_prefix)
        writer.add_add_bos_token(self.add_bos)
        writer.add_add_eos_token(self.add_eos)
        for role, index in self.special_ids.items():
            getattr(writer, f"add_{role}_token_id")(index)
        writer.add_chat_template([{"name": name, "template": text} for name, text in self.chat_templates.items()])
