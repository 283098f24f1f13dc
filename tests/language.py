"""Tiny random language models, and a tokenizer of bytes, so that characters span tokens."""

from contextlib import asynccontextmanager

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from asynctrain import Inbox, Loss, Orchestrator, Recipe
from asynctrain_plugins.llm import pack, token_log_probs

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
END, VOCABULARY = 1, 258
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_HEADS = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.2}
_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
CONFIGS = {
    "GPT-2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "Llama": ("llama", _HEADS),
    "Qwen": ("qwen3", _HEADS | {"head_dim": 4}),
    "a window in some layers": ("qwen2", _HEADS | _WINDOW),
    "a window": ("mistral", _HEADS | {"sliding_window": 4}),
    "OPT": (
        "opt",
        {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
    ),
    "convolutions": ("lfm2", _HEADS | {"layer_types": ["conv", "full_attention"]}),
}


def make_tokenizer(template=TEMPLATE):
    pieces = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=pieces[0], eos_token=pieces[END], chat_template=template
    )


def make_base(kind="Llama", context=2048):
    name, options = CONFIGS[kind]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": END, "pad_token_id": END}
    config = transformers.AutoConfig.for_model(
        name, max_position_embeddings=context, initializer_range=0.3, **options, **tokens
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    hostile = {"temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0, "min_new_tokens": 9}
    model.generation_config.update(do_sample=True, **hostile)
    return model


def adapted(kind):
    options = {"lora_dropout": 0.5, "init_lora_weights": False, "fan_in_fan_out": kind == "GPT-2"}
    return get_peft_model(
        make_base(kind),
        LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options),
    )


def reciting(tokenizer, script):
    """A model that writes `script(its prompt)`, whatever is drawn. It cannot be batched."""

    def recite(model, args, kwargs, output):
        text = tokenizer.decode(ids := kwargs["input_ids"][0].tolist())
        prompt = text[: text.rfind("assistant\n") + len("assistant\n")]
        whole = [*tokenizer.encode(prompt + script(prompt)), END]
        output.logits[0, -1, whole[min(len(ids), len(whole) - 1)]] = 99
        output.cache = None

    (model := make_base()).register_forward_hook(recite, with_kwargs=True)
    model.config.recites = True
    return model


def policy_gradient(model, batch):
    mask, now = batch["mask"], token_log_probs(model, batch)
    gap = (now - batch["log_probs"]).abs().max()
    return Loss(-(now * batch["rewards"][:, None])[mask].mean(), mask.sum(), {"gap": gap})


def recipe_of(model):
    return Recipe(
        model=model,
        optimizer=lambda m: torch.optim.Adam([p for p in m.parameters() if p.requires_grad], 0.05),
        loss=policy_gradient,
    )


def rated():
    return Inbox(max_wait=0, collate=lambda samples: pack(*zip(*samples, strict=True)))


@asynccontextmanager
async def policy_of(model):
    orchestrator = Orchestrator(recipe_of(model), seed=0, threads=1)
    async with orchestrator.open_run(Inbox()) as run, run.policy() as policy:
        yield policy
