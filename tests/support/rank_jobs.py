"""What the tests of parallelism have each rank do. One process does the same for comparison."""

import copy
import os
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig, StoppingCriteria
from transformers.distributed import DistributedConfig

import xpu_llm.transformers
from support import error, greedy, in_steps, left_padded
from support.simulated_xpu import SimulatedXpu
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain
from xpu_llm.backends.native import NativePlan
from xpu_llm.backends.ops import CausalConv, LatentAppend, RopeAppend
from xpu_llm.families import (
    Block,
    BlockList,
    CallSpec,
    Family,
    attention_of,
    mlp_of,
    norm_of,
    registry,
    rope_of,
)

IDS, MASK = left_padded([27, 9])


def load(folder, tp=1, pp=1, **options):
    config = DistributedConfig(tp_size=tp, pp_size=pp)
    if str(folder).endswith(".gguf"):
        options |= {"with_tokenizer": False, "distributed_config": config}
        return AutoModelForCausalLM.from_gguf(folder, **options)[0]
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options)


@contextmanager
def native_appends():
    """A list that gets an entry for each block with state that runs in a native plan."""
    kinds = RopeAppend | LatentAppend | CausalConv
    run, layers = NativePlan.run, []

    def spy(plan, step, start=0, stop=None):
        layers.extend(op for op in plan.ops[start:stop] if isinstance(op, kinds))
        run(plan, step, start, stop)

    with mock.patch.object(NativePlan, "run", spy):
        yield layers


@dataclass
class Observed:
    logits: object
    on_eager_path: object
    tokens: list
    scores: object
    """Those that each new token was chosen by."""
    fused_layers: int
    """Those that one forward ran natively."""
    weight_bytes: int
    notes: list

    def error_against(self, whole):
        pairs = (self.logits, whole.logits), (self.on_eager_path, whole.on_eager_path)
        # Up to the first choice that differs, which only a near tie can then have caused.
        same = np.equal(self.tokens, whole.tokens).all(0)[IDS.shape[1] :]
        steps = int(same.cumprod().sum()) + 1
        pairs += ((self.scores[:steps], whole.scores[:steps]),)
        return max(error(*map(torch.from_numpy, pair)) for pair in pairs)


def observe(folder, tp=1, pp=1, **options):
    return observed(load(folder, tp, pp, **options))


def observed(model):
    def shown(logits):
        return logits[MASK > 0].float().nan_to_num(neginf=0).numpy()

    report, ids = explain(model), IDS % model.config.get_text_config().vocab_size
    assert report.fused, report
    with native_appends() as layers:
        logits = in_steps(model, ids, [24, 2, 1], MASK)
    options = {"output_logits": True, "return_dict_in_generate": True}
    output = greedy(model, ids, 5, attention_mask=MASK, **options)
    chosen = output.sequences.tolist(), torch.stack(output.logits).nan_to_num(neginf=0).numpy()
    decoder = next(each for each in model.modules() if hasattr(each, "fusion"))
    with decoder.fusion.bypassed():
        stock = in_steps(model, ids, [24, 2, 1], MASK)
    return Observed(
        shown(logits), shown(stock), *chosen, len(layers) // 3, report.weight_bytes, report.notes
    )


def llama_as_blocks(read_mlp=mlp_of, **attention_fields):
    """A context in which Llama's layers are described as lists of blocks."""

    def read_layer(layer, decoder, index):
        attention = attention_of(layer.self_attn, rope=rope_of(decoder, index))
        first = Block(replace(attention, **attention_fields), norm_of(layer.input_layernorm))
        second = Block(read_mlp(layer.mlp), norm_of(layer.post_attention_layernorm))
        return BlockList((first, second))

    return mock.patch.dict(registry.FAMILIES, llama=Family(read_layer))


def observe_as_blocks(folder, tp, pp, calls_mlp):
    with llama_as_blocks(CallSpec if calls_mlp else mlp_of):
        return observe(folder, tp, pp)


def all_reduces(folder, tp):
    """How many one token takes on the fused tier, and on the eager path."""
    model, counts = load(folder, tp), []
    for tier in nullcontext(), model.model.fusion.bypassed():
        with tier, mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            model(IDS[:1, :1] % model.config.vocab_size)
        # The ranks compare their calls, and look up the embedding.
        counts.append(spy.call_count - 2)
    return counts


def layer_sizes(folder, tp=1, pp=1):
    """The number of weights of each parameter that has more than one dimension."""
    parameters = load(folder, tp, pp).named_parameters()
    return {name: each.numel() for name, each in parameters if each.squeeze().ndim > 1}


def hybrid_uses(folder, tp=1, pp=1):
    """What stages with different kinds of state might do differently."""
    model = load(folder, tp, pp)
    ids, results = IDS % model.config.vocab_size, {}
    results["beams"] = greedy(model, ids, 4, attention_mask=MASK, num_beams=2)
    results["lookup"] = greedy(model, ids[:1, :9].repeat(1, 2), 6, prompt_lookup_num_tokens=3)
    with model.model.fusion.bypassed():
        cache = DynamicCache(config=model.config)
        results["a stock cache"] = in_steps(model, ids, [5, 2, 1], cache=cache)
        results["no cache"] = model(ids[:, :5], use_cache=False).logits
    # One at a time, so that a stage without recurrent state could reuse the first one's pages.
    sizes = ContinuousBatchingConfig(num_blocks=32, page_size=4, max_requests_per_batch=1)
    wanted = GenerationConfig(max_new_tokens=3, do_sample=False)
    prompts = [ids[0, :length].tolist() for length in (9, 13)]
    with native_appends() as layers:
        outputs = model.generate_batch(prompts, wanted, sizes, progress_bar=False)
    assert layers
    results["batching"] = torch.tensor([each.generated_tokens for each in outputs.values()])
    return {name: value.numpy() for name, value in results.items()}


def with_layer_inputs(folder, embeddings, inputs, pp=1):
    given = None if inputs is None else torch.from_numpy(inputs)
    model = load(folder, 1, pp)
    return model(inputs_embeds=torch.from_numpy(embeddings), per_layer_inputs=given).logits.numpy()


def in_ipex_style(folder, stages):
    xpu_llm.transformers.init_pipeline_parallel()
    model = xpu_llm.transformers.AutoModelForCausalLM.from_pretrained(
        folder, optimize_model=True, pipeline_parallel_stages=stages
    )
    result = observed(model)
    assert model.first_token_time > 0 and model.rest_cost_mean > 0
    return result


def weight_of(folder, name, tp=1, **options):
    weight = load(folder, tp, **options).get_parameter(name)
    return weight.dequantize().numpy()


class StopsOnRank(StoppingCriteria):
    def __call__(self, ids, scores, **_):
        is_mine = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        return torch.full([len(ids)], is_mine and ids.shape[1] >= IDS.shape[1] + 3)


def uses(folder, tp=1, pp=1):
    """Other things that people do with a model, and what each gives."""
    model, results = load(folder, tp, pp), {}
    padded = {"attention_mask": MASK, "max_new_tokens": 8}
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    results["sampling"] = model.generate(IDS, do_sample=True, **padded)
    results["beams"] = model.generate(IDS, num_beams=3, **padded)
    results["a stop on one rank"] = model.generate(IDS, stopping_criteria=[StopsOnRank()], **padded)
    results["prompt lookup"] = greedy(model, IDS[:1].repeat(1, 2), prompt_lookup_num_tokens=3)
    results["a prompt in chunks"] = model(IDS[:1].repeat(1, 25)).logits
    results["embeddings"] = model(inputs_embeds=model.get_input_embeddings()(IDS)).logits
    results["loss"] = model(IDS, labels=IDS).loss
    results["the decoder"] = model.model(IDS, return_dict=False)[0]
    results["a built mask"] = model(IDS, torch.ones(2, 1, 27, 27, dtype=torch.bool)).logits
    # A streamer of the caller's own has that rank's steps take another way through Python.
    streamer = mock.Mock() if dist.is_initialized() and dist.get_rank() == 0 else None
    results["a streamer on one rank"] = greedy(model, IDS[:1], 3, streamer=streamer)
    results["a copy"] = copy.deepcopy(model)(IDS).logits
    with torch.enable_grad():
        results["without no_grad"] = model.requires_grad_(False)(IDS).logits
    if not dist.is_initialized() or dist.get_rank() == 0:
        # This builds and checks a new plan, which must not wait for the others.
        assert explain(model.float()).fused
    results["after a new plan"] = model(IDS).logits
    return {name: value.numpy() for name, value in results.items()}


def batched(folder, tp=1, pp=1):
    prompts = [IDS[0, :length].tolist() for length in (27, 3, 12)]
    sizes = ContinuousBatchingConfig(num_blocks=16, page_size=16, max_batch_tokens=32)
    wanted = GenerationConfig(max_new_tokens=4, do_sample=False)
    model = load(folder, tp, pp)
    with native_appends() as layers:
        outputs = model.generate_batch(prompts, wanted, sizes, progress_bar=False)
    assert layers and not any(output.error for output in outputs.values())
    return [output.generated_tokens for output in outputs.values()]


def managed(folder, tp, pp):
    """Each rank has another random state, and only the first one's requests count."""
    model, rank = load(folder, tp, pp), dist.get_rank()
    torch.manual_seed(rank)
    sizes = ContinuousBatchingConfig(num_blocks=16 + rank, page_size=4)
    wanted = GenerationConfig(max_new_tokens=6, do_sample=True, num_return_sequences=2)
    with model.continuous_batching_context_manager(
        wanted, continuous_batching_config=sizes
    ) as each:
        each.add_requests([IDS[0, : 9 + rank].tolist(), []])
        for _ in range(2):
            with each.pause(), torch.no_grad():
                model(IDS)
    return sorted((output.request_id, output.generated_tokens) for output in each)


def misuse(folder, tp, pp, what):
    model, rank = load(folder, tp, pp), dist.get_rank()
    warnings.simplefilter("ignore", SlowPathWarning)
    match what:
        case "other tokens":
            model(IDS.roll(rank, 1))
        case "another length":
            model(IDS[:, rank:])
        case "a hook on one rank":
            if rank:
                model.model.norm.register_forward_hook(lambda *_: None)
            model(IDS)
        case "a bad id":
            model(torch.tensor([[model.config.vocab_size]]))
        case "hidden states":
            model(IDS, output_hidden_states=True)
        case "training":
            with torch.enable_grad():
                model.requires_grad_(True)(IDS)
        case "saving":
            model.save_pretrained(folder)
        case "dequantizing":
            model.dequantize()
        case "resizing":
            model.resize_token_embeddings(300)


def die_while_generating(folder, tp, pp, victim):
    def dies(ids, scores):
        if dist.get_rank() == victim and ids.shape[1] > IDS.shape[1] + 2:
            os._exit(1)
        return scores

    greedy(load(folder, tp, pp), IDS, logits_processor=[dies])


def on_simulated_cards(folder, tp, pp):
    """Gloo carries the tensors through the host, as it does where there is no xccl."""
    with pytest.MonkeyPatch.context() as patch:
        SimulatedXpu(patch)
        patch.setattr(torch.xpu, "device_count", lambda: 2)
        patch.setattr(torch.xpu, "set_device", lambda index: None)
        model = load(folder, tp, pp, load_in_4bit=True, device_map="xpu", backend="torch")
        ids = IDS % model.config.vocab_size
        logits = model(ids.to(model.device), MASK.to(model.device)).logits
        return {str(each.device) for each in model.parameters()}, logits.cpu()[MASK > 0].numpy()
