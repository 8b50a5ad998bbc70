"""`attn_implementation="nvdsl"`, held to eager attention in tiny models with random weights."""

import copy
import functools
import subprocess
import sys

import pytest

import nvdsl as nv
from nvdsl import ops
from tests.sweeps import all_but_first, sweep

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.25, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
WINDOW = GROUPED | {"sliding_window": 3}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.25}
BART |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "forced_eos_token_id": None}
FAMILIES = {
    "llama": ("LlamaForCausalLM", GROUPED),
    "mistral": ("MistralForCausalLM", WINDOW),
    "qwen2": (
        "Qwen2ForCausalLM",
        WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "num_hidden_layers": 2},
    ),
    "qwen2_moe": ("Qwen2MoeForCausalLM", GROUPED | EXPERTS),
    "gpt2": ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 2}),
    "bert": ("BertForMaskedLM", {}),
    "modernbert": (
        "ModernBertForMaskedLM",
        {"local_attention": 4, "num_hidden_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "bart": ("BartForConditionalGeneration", BART),
    "gemma2": ("Gemma2ForCausalLM", GROUPED),
    "gpt_oss": ("GptOssForCausalLM", GROUPED | {"num_local_experts": 4}),
    "llama4": ("Llama4ForCausalLM", GROUPED | {"intermediate_size_mlp": 32}),
    "t5": ("T5EncoderModel", {"d_ff": 32, "d_kv": 16}),
    "bloom": ("BloomForCausalLM", {}),
    "xglm": ("XGLMForCausalLM", {"ffn_dim": 32}),
}
MASKS = {
    "ends": ["000111111", "111110000", "000000000"],
    "gaps": ["110011011", "011100110"],
    "none": ["111111111", "111111111"],
}


@pytest.fixture(autouse=True)
def registered():
    ops.register_with_transformers()


@pytest.fixture
def device(nvdsl_torch_device):
    return nvdsl_torch_device if torch.cuda.is_available() else "cpu"


def build(family, device, **settings):
    name, own = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    config = kind.config_class(**SIZES | own | settings, attn_implementation="nvdsl")
    return kind(config).to(device, torch.float16).eval()


def eager(model, dtype):
    model = copy.deepcopy(model).to(dtype)
    model.set_attn_implementation("eager")
    return model


def batch(masks, device):
    mask = torch.tensor([[*map(int, row)] for row in MASKS[masks]], device=device)
    tokens = torch.randint(3, 32, mask.shape, generator=torch.Generator().manual_seed(0))
    return tokens.to(device), mask


def assert_as_eager(run, model, reference=None):
    """Each tensor that `run` gives is about as near to f32's as that of eager f16 is."""
    wanted, peers = ((reference or run)(eager(model, t)) for t in (torch.float32, torch.float16))
    for got, want, peer in zip(run(model), wanted, peers, strict=True):
        assert (got - want).norm() <= 3 * (peer - want).norm() < 0.1 * want.norm()


def with_gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    loss = (logits * weights.to(logits.device)).sum()
    gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return logits, torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize(
    ("family", "masks"),
    [
        ("mistral", "ends"),
        *(sweep(family, "gaps") for family in ("mistral", "gpt2", "modernbert")),
        *(sweep(family, "ends") for family in ("bert", "bart")),
        sweep("llama", "none"),
    ],
)
def test_training_with_padding(family, masks, device):
    tokens, mask = batch(masks, device)
    # The decoder is shorter than the encoder, and has padding of its own.
    decoder = {"decoder_input_ids": tokens[:, 2:], "decoder_attention_mask": mask[:, :-2]}
    extra, real = (decoder, mask[:, :-2]) if family == "bart" else ({}, mask)

    def run(model):
        logits = model(tokens, attention_mask=mask, **extra).logits
        # Eager attention's own NaN would be no fault of ours.
        assert logits.isfinite().all() or model.config._attn_implementation == "eager"
        return with_gradients(model, logits[real.bool()])

    assert_as_eager(run, build(family, device))


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        ("mistral", "static"),
        sweep("qwen2_moe", "dynamic"),
        sweep("bart", "dynamic"),
    ],
)
def test_generate_from_prompts_padded_on_either_side(family, cache, device):
    tokens, mask = (x[:2, 2:6] for x in batch("ends", device))
    options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}

    def run(model):
        # Every model is led to the same tokens, so that a near tie cannot part them.
        result = model.generate(
            tokens,
            attention_mask=mask,
            prefix_allowed_tokens_fn=lambda row, so_far: [3 + row + len(so_far)],
            **options,
        )
        return [torch.stack(result.logits)]

    assert_as_eager(run, build(family, device))


def in_chunks(model, forward, tokens, mask, cache):
    """The real tokens' logits, from a prefill in two chunks and two steps of decoding."""
    kind = {"dynamic": transformers.DynamicCache, "static": transformers.StaticCache}[cache]
    state = kind(config=model.config, **{"max_cache_len": 12} if cache == "static" else {})
    with torch.no_grad():
        chunks = [
            forward(tokens[:, start:end], mask[:, :end], None, state).logits
            for start, end in ((0, 3), (3, 7), (7, 8), (8, 9))
        ]
    return [torch.cat(chunks, 1)[mask.bool()]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("masks", "cache"), [("ends", "static"), ("gaps", "dynamic"), ("none", "dynamic")]
)
def test_prefill_in_chunks(masks, cache, device):
    inputs = batch(masks, device)
    assert_as_eager(lambda model: in_chunks(model, model, *inputs, cache), build("qwen2", device))


@pytest.mark.parametrize(
    "by", all_but_first(["position_ids", "cu_seq_lens", "compiled", "captured"])
)
def test_a_packed_batch_is_its_sequences_alone(by, device, monkeypatch):
    if by == "captured":
        monkeypatch.setattr("nvdsl.ops.huggingface.masks.is_tracing", lambda _: True)
    tokens, lengths = batch("none", device)[0], [5, 1, 3, 2, 7]
    positions = torch.cat([*map(torch.arange, lengths)]).view_as(tokens).to(device)
    # With a cache, Transformers does not look for sequences in the positions.
    options = {"position_ids": positions, "use_cache": by == "cu_seq_lens"}
    if by == "cu_seq_lens":
        ends = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        options |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 7}

    def packed(model):
        forward = compiled(model) if by == "compiled" else model
        return with_gradients(model, forward(tokens, **options).logits.flatten(0, 1))

    def alone(model):
        each = [model(part[None]).logits[0] for part in tokens.flatten().split(lengths)]
        return with_gradients(model, torch.cat(each))

    assert_as_eager(packed, build("mistral", device), alone)


def compiled(model):
    torch.compiler.reset()
    if model.config._attn_implementation == "eager":
        return model
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.mark.sweep
def test_training_in_one_graph_under_autocast(device):
    model, (tokens, mask) = build("mistral", device), batch("ends", device)
    forward = compiled(model.float())

    def run(each):
        with torch.autocast(tokens.device.type, torch.float16, enabled=each is model):
            logits = (forward if each is model else each)(tokens, attention_mask=mask).logits
        return with_gradients(each, logits[mask.bool()])

    assert_as_eager(run, model)
    # On a GPU, the assertion would spoil the context.
    if device == "cpu":
        mask[0, 5] = 0
        with pytest.raises(RuntimeError, match="padding between its tokens"):
            run(model)


@pytest.mark.sweep
def test_a_static_cache_in_one_graph(device):
    inputs = batch("gaps", device)
    assert_as_eager(
        lambda model: in_chunks(model, compiled(model), *inputs, "static"), build("llama", device)
    )


@pytest.mark.sweep
def test_generate_compiles_its_step_once(device):
    model, (tokens, mask), graphs = build("llama", device), batch("gaps", device), []
    torch.compiler.reset()
    settings = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    settings._compile_all_devices = True
    options = {"attention_mask": mask, "max_new_tokens": 5, "cache_implementation": "static"}
    got = model.generate(tokens, compile_config=settings, **options)
    want = eager(model, torch.float32).generate(tokens, disable_compile=True, **options)
    assert torch.equal(got, want) and len(graphs) == 1


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("gemma2", "the option softcap"),
        ("xglm", "reads or changes the attention mask itself"),
        sweep("bloom", "reads or changes the attention mask itself"),
        sweep("gpt_oss", "the option s_aux"),
        sweep("llama4", "a chunked mask"),
        sweep("t5", "the option position_bias"),
    ],
)
def test_a_model_that_needs_more_is_refused(family, named, device):
    with pytest.raises((nv.ArgumentError, AttributeError), match=named):
        build(family, device)(batch("none", device)[0])


def test_a_call_that_needs_more_is_refused(device):
    model, (tokens, mask) = build("llama", device, attention_dropout=0.1), batch("ends", device)
    ends = torch.tensor([0, 27], device=device)
    refused = {
        "custom attention_mask": {"attention_mask": mask.bool()[:, None, None].expand(3, 1, 9, 9)},
        "3D attention_mask": {"attention_mask": mask[:, None]},
        "option output_attentions": {"output_attentions": True},
        "option head_mask": {"head_mask": torch.ones(2)},
        "option never_heard_of": {"never_heard_of": 0},
        "cu_seq_lens_k alone": {"cu_seq_lens_q": ends},
        "beside padding": {"attention_mask": mask, "cu_seq_lens_q": ends, "cu_seq_lens_k": ends},
    }
    for named, options in refused.items():
        with pytest.raises(nv.ArgumentError, match=named):
            model(tokens, **options)
    with pytest.raises(nv.ArgumentError, match=r"dropout of 0\.1"):
        model.train()(tokens)
    with pytest.raises(nv.ArgumentError, match="float32"):
        model.eval().float()(tokens)
    with pytest.raises(nv.ArgumentError, match="head dim of 256"):
        build("mistral", device, head_dim=256)(*batch("gaps", device))


def test_a_mask_overlay_is_refused():
    from transformers.masking_utils import create_causal_mask

    config = transformers.LlamaConfig(attn_implementation="nvdsl")
    create = functools.partial(create_causal_mask, config, torch.empty(1, 4, 8), None, None)
    for overlay in "and_mask_function", "or_mask_function":
        with pytest.raises(nv.ArgumentError, match=overlay):
            create(**{overlay: lambda batch, head, query, key: key == 0})
    with pytest.raises(nv.ArgumentError, match="a mask overlay"):
        create(block_sequence_ids=torch.zeros(1, 4, dtype=int))


@pytest.mark.sweep
def test_importing_the_ops_does_not_import_transformers():
    code = "import sys, nvdsl.ops; sys.exit('transformers' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
