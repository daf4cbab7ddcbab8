"""Tiny checkpoints with a multi-token prediction head, under the names that real ones have."""

import torch
from safetensors.torch import load_file, save_file

from census import tiny_model
from xpu_llm.runtime.mtp import HeadDrafter
from xpu_llm.runtime.pacing import Pace

_QWEN = "mtp.fc mtp.pre_fc_norm_embedding mtp.pre_fc_norm_hidden mtp.norm mtp.layers.0"
_DEEPSEEK = "{0}.eh_proj {0}.enorm {0}.hnorm {0}.shared_head.norm {0}"
_ERNIE = "model.mtp_linear_proj.0 model.mtp_emb_norm.0 model.mtp_hidden_norm.0 model.norm"
NAMES = {
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "mellum"], _QWEN),
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "glm4_moe_lite"], _DEEPSEEK),
    "ernie4_5_moe": f"{_ERNIE} model.mtp_block.0",
    "qwen3_5": _QWEN,
}


def with_head(folder, family="qwen3_5_text", is_good=True, **options):
    """A good head is often right: like its model, it goes mostly by the last token."""
    if family == "mellum":
        kinds = ["sliding_attention", "full_attention"]
        options |= {"num_hidden_layers": 2, "layer_types": kinds, "sliding_window": 6}
    if family in ("mellum", "glm4_moe_lite"):
        options["num_nextn_predict_layers"] = 1
    model = tiny_model(family, tie_word_embeddings=False, **options)
    config = model.config.get_text_config()
    model.generation_config.eos_token_id = None
    width, count = config.hidden_size, config.num_hidden_layers
    model.get_input_embeddings().weight.data *= 2.5 * width**0.5
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    joined, of_embedding, of_hidden, norm, layer = (
        NAMES[family].format(f"model.layers.{count}").split()
    )
    kinds = getattr(config, "layer_types", None) or [None] * count
    kind = "sliding_attention" if family == "mellum" else "full_attention"
    like = f".layers.{max(i for i in range(count) if kinds[i] in (kind, None))}."
    generator = torch.Generator().manual_seed(0)

    def near(tensor):
        return tensor * (1 + 0.1 * torch.randn(tensor.shape, generator=generator))

    head = {f"{layer}.{key.split(like)[1]}": near(t) for key, t in tensors.items() if like in key}
    # A bad one goes by the earlier tokens too, so that a fault in its cache shows.
    head[f"{layer}.self_attn.o_proj.weight"] *= 1 if is_good else 10
    final = next(t for key, t in tensors.items() if key.endswith("model.norm.weight"))
    plain = torch.full_like(final, round(float(final.mean())))
    matrix = torch.randn(width, 2 * width, generator=generator) / width**0.5
    head |= {
        f"{joined}.weight": 0.1 * matrix + 2.5 * torch.eye(width, 2 * width) if is_good else matrix,
        f"{of_embedding}.weight": near(plain),
        f"{of_hidden}.weight": near(final),
        f"{norm}.weight": near(final),
    }
    save_file(head | tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def drafting(monkeypatch, counts=(3, 1, 0, 0, 4, 2)):
    """Rounds have these numbers of drafts in turn, whatever the clock says.

    The result gets the drafts of each round, and how many were right.
    """
    rounds, call = [], HeadDrafter.__call__
    made = []

    def spy(self, *args):
        drafts, scores = call(self, *args)
        made[:] = self._drafts
        return drafts, scores

    def record(self, count, right, seconds):
        rounds.append((made[:count], right))

    monkeypatch.setattr(Pace, "rests", property(lambda self: not self.drafts()))
    monkeypatch.setattr(Pace, "drafts", lambda _: counts[len(rounds) % len(counts)])
    monkeypatch.setattr(Pace, "record", record)
    monkeypatch.setattr(HeadDrafter, "__call__", spy)
    return rounds


def share_right(rounds):
    return sum(right for _, right in rounds) / sum(len(drafts) for drafts, _ in rounds)
