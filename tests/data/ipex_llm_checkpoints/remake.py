"""Has ipex-llm itself write the checkpoints here. README.md says in which environment."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from ipex_llm import optimize_model
from ipex_llm import transformers as theirs
from ipex_llm.transformers import low_bit_linear
from safetensors.torch import save_file

HERE = Path(__file__).parent
IDS = torch.arange(3, 40, 5)[None]
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 40,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# The model type, what its configuration changes, and the options of from_pretrained.
CASES = {
    "llama": ("llama", {}, {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "intermediate_size": 200}, {}),
    "phi3": ("phi3", {}, {"modules_to_not_convert": ["lm_head"]}),
    "gpt2": ("gpt2", {"n_positions": 16, "n_inner": 32}, {}),
    # T5 casts the input of `wo` to its weight's dtype, which ipex-llm would make uint8.
    "t5": (
        "t5",
        {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 1},
        {"modules_to_not_convert": ["wo"]},
    ),
    "bert": ("bert", {"max_position_embeddings": 16}, {}),
}


def randomized(model):
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        noise = torch.randn(each.shape)
        each.data = noise * 0.2 + name.endswith("weight") if each.ndim == 1 else noise / 8
    return model.eval()


def float_model(auto, model_type, changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    return randomized(getattr(transformers, auto).from_config(config))


def write(name, model, output, **matrices):
    shutil.rmtree(HERE / name, ignore_errors=True)
    model.save_low_bit(str(HERE / name))
    save_file({"output": output.float()} | matrices, HERE / name / "expected.safetensors")


def decoded(linear):
    size = linear.weight_shape, linear.weight_length
    return low_bit_linear.ggml_int4_convert_fp32(linear.weight.data, *size)


def through_auto_class(name, model_type, changes, options):
    auto = {"bert": "AutoModel", "t5": "AutoModelForSeq2SeqLM"}.get(name, "AutoModelForCausalLM")
    with tempfile.TemporaryDirectory() as folder:
        float_model(auto, model_type, changes).save_pretrained(folder)
        load = partial(getattr(theirs, auto).from_pretrained, folder, load_in_4bit=True, **options)
        model = load()
        # Its own Phi-3 attention does not run on this Transformers.
        running = load(optimize_model=False) if name == "phi3" else model
    model.config.name_or_path = ""
    output = running(IDS, **{"decoder_input_ids": IDS} if name == "t5" else {})[0]
    if name == "llama":
        write(name, model, output, qkv=decoded(model.model.layers[0].self_attn.qkv_proj))
    else:
        write(name, model, output)


def plain_modules():
    layers = torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 3)
    model = optimize_model(randomized(torch.nn.Sequential(*layers)))
    output = model(torch.eye(64))
    write("sequential", model, output)
    # What moving the model to a GPU does to a weight.
    weight = model[0].weight
    weight.data = low_bit_linear.ggml_q_format_convet_cpu2xpu(weight.data, 64 * 96, weight.qtype)
    write("sequential_on_gpu", model, output)


torch.set_grad_enabled(False)
for name, case in CASES.items():
    through_auto_class(name, *case)
tied = optimize_model(float_model("AutoModelForCausalLM", "llama", {"tie_word_embeddings": True}))
write("llama_by_optimize_model", tied, tied(IDS).logits)
plain_modules()
