"""Published chat templates, which trl ships, and models that say a given text."""

from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from snugfit.chat.markup import TAG
from snugfit.chat.template import ChatTemplate

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)
END_OF_TURN = "<|stop|>"


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def stock_render(source, messages, add_generation_prompt=False, **variables):
    options = {"chat_template": source, "add_generation_prompt": add_generation_prompt}
    return render_jinja_template([messages], **options, bos_token="<s>", eos_token="</s>", **variables)[0][0]


@cache
def template_of(source):
    def render(*arguments, **variables):
        try:
            return stock_render(source, *arguments, **variables)
        except Exception:
            return ""

    return ChatTemplate(render, source, set(TAG.findall(source)))


def tool(name, **properties):
    schemas = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    described = {key: schema | {"description": "A value."} for key, schema in schemas.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def scripted_model(folder, template, says=(), special=(), added=(), replies=(), **tokenizer_options):
    """A Llama over bytes that answers any prompt with the tokens `says`, each of which it can say only once.

    Its blocks add nothing, and its output layer leads from each token to the next. Any other token leads to the first.
    Each of `replies` is a token that a prompt may end in, and then the tokens that answer such a prompt.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TURN, *special])
    pieces = [*says, *added, *(piece for reply in replies for piece in reply)]
    backend.add_tokens([AddedToken(piece, normalized=False) for piece in pieces if piece not in special])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TURN, bos_token="<s>", chat_template=template, **tokenizer_options
    )
    chain = [backend.token_to_id(piece) for piece in [*says, END_OF_TURN]]
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=16384,
        bos_token_id=None,
        eos_token_id=chain[-1],
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    block = model.model.layers[0]
    embedding = model.model.embed_tokens.weight
    for weight in (block.self_attn.o_proj.weight, block.mlp.down_proj.weight, embedding, model.lm_head.weight):
        weight.zero_()
    embedding[:, 0] = 1
    for step, token in enumerate(chain):
        model.lm_head.weight[token, step] = 4
        embedding[token] = torch.eye(128)[step + 1]
    links = [link for reply in replies for link in pairwise(map(backend.token_to_id, [*reply, END_OF_TURN]))]
    for step, (token, following) in enumerate(links, start=len(chain) + 1):
        embedding[token] = torch.eye(128)[step]
        model.lm_head.weight[following, step] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
