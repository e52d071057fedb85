"""The objects that a release saves, and the work that they must do alike in every later version.

Run with a release's `moe_gate`, and the oldest supported torch and transformers, it writes the fixtures of that
release's format into a new folder beside it:

    PYTHONPATH=<a checkout of the release> python tests/release/release_cases.py FORMAT
"""

import copy
import dataclasses
import inspect
import io
import json
import lzma
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import moe_gate

EXAMPLES = Path(moe_gate.__file__).parents[1] / "examples"
TEXT = " ".join(str(number**2) for number in range(200))
EXAMPLE_FLAGS = "--layers 1 --width 32 --experts 2 --top-k 1 --context 8"
HIDDEN = 16
COEFFS = {"balance_coeff": 0.7, "sequence_balance_coeff": 0.4, "z_coeff": 0.05}


def gate(**options):
    return moe_gate.TopKGate(HIDDEN, 4, 2, track_load=True, drop_by="weight", **options)


def moe(activation, **options):
    return moe_gate.MoE(gate(), 8, activation=activation, bias=True, shared_intermediate_size=8, **options)


LAYERS = {
    "top_k": lambda: gate(bias=True, selection_bias=True, score="sigmoid", scale=2.5, capacity_factor=1.0, **COEFFS),
    "expert_choice": lambda: moe_gate.ExpertChoiceGate(HIDDEN, 4, 2.0, bias=True),
    "moe": lambda: moe_gate.MoE(gate(**COEFFS), 8, shared_intermediate_size=8),
    "mixture_of_attention": lambda: moe_gate.MixtureOfAttention(gate(), 2, 4, bias=True, window=4),
    "routed_attention": lambda: moe_gate.RoutedAttention(gate(), 2, 4, num_key_value_heads=1),
    # Each field of an Activation differs from its default in one of these, and every limit is low enough to matter.
    "moe_clamped": lambda: moe(moe_gate.Activation("silu", alpha=3.0, limit=0.5, shift=1.0, interleaved=True)),
    "moe_clamped_after": lambda: moe(moe_gate.Activation("gelu_tanh", limit=0.25, limit_after=True), shared_gate=True),
    "moe_not_gated": lambda: moe("relu2", weigh_inputs=True),
    "moe_invariant": lambda: moe_gate.MoE(gate(batch_invariant=True), 8, shared_intermediate_size=8),
    "normed_attention": lambda: moe_gate.MixtureOfAttention(gate(), 2, 4, qk_norm=True),
}
# For each patched block: its family, its name in a layer, and the settings that make it small.
BLOCKS = {
    "mixtral": ("mixtral", "mlp", {"num_local_experts": 4}),
    "gpt_oss": ("gpt_oss", "mlp", {"num_local_experts": 4, "head_dim": 8}),
    "deepseek_v3": (
        "deepseek_v3",
        "mlp",
        {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 8}
        | {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    ),
    "jetmoe_mlp": ("jetmoe", "mlp", {"num_local_experts": 4, "kv_channels": 4}),
    "jetmoe_attention": ("jetmoe", "self_attention", {"num_local_experts": 4, "kv_channels": 4}),
    "llama4": ("llama4_text", "feed_forward", {"num_local_experts": 4, "head_dim": 8}),
}
_FIRST_FORMAT = dict.fromkeys(
    ["moe_clamped", "moe_clamped_after", "moe_not_gated", "moe_invariant", "normed_attention", "llama4"], 2
)
FORMATS = 1, 2
IDS = torch.arange(12).view(2, 6) ** 2 % 7


def folder_of(version):
    return Path(__file__).parent / f"format-{version}"


def saved_by(version, names):
    """Those of `names` that the release of this format could make."""
    return [name for name in names if _FIRST_FORMAT.get(name, 1) <= version]


def stock_model(name):
    import transformers

    family, _, settings = BLOCKS[name]
    sizes = {"vocab_size": 8, "hidden_size": HIDDEN, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        tensor.copy_(0.3 * waves(tensor.numel(), len(key)).view_as(tensor))
    return model


def patched_block(name):
    block = stock_model(name).model.layers[0].get_submodule(BLOCKS[name][1])
    assert not moe_gate.patch(block, experts=True, track_load=True).skipped
    return block


def make(name):
    return LAYERS[name]() if name in LAYERS else patched_block(name)


def waves(count, first=0):
    """Not random numbers, whose stream may differ between releases of torch."""
    return (torch.arange(first, first + count, dtype=torch.float64) ** 2).sin().float()


def tokens(length=6, width=HIDDEN):
    return waves(2 * length * width).view(2, length, width)


def output(module, x):
    if type(module).__name__ == "JetMoeAttention":
        angles = tokens(width=module.head_dim).to(x)
        return module(x, position_embeddings=(angles.cos(), angles.sin()))[0]
    y = module(x)
    return y.dense() if isinstance(y, moe_gate.Routing) else y[0] if isinstance(y, tuple) else y


def train_step(module):
    """One step of training, and all that it shows of the module's state."""
    seen = {"load before": moe_gate.expert_load(module), "output": output(module.train(), tokens())}
    if any(isinstance(part, moe_gate.TopKGate) for part in module.modules()):
        seen["losses"] = moe_gate.auxiliary_losses(module)
    module.zero_grad()
    seen["output"].square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.01).step()
    module.zero_grad()
    seen["load"] = moe_gate.expert_load(module)
    if any(key.endswith(("selection_bias", "correction_bias")) for key in module.state_dict()):
        moe_gate.update_selection_bias(module, 0.01)
        output(module, tokens())  # So that a saved module has a load.
    return seen | {"output": seen["output"].detach(), "state": copy.deepcopy(dict(module.state_dict()))}


def saved_module(name):
    module = make(name)
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.3)
    if name in ("top_k", "moe"):
        moe_gate.set_auxiliary_loss_scale(module, 3.0)
    train_step(module)
    return {"module": module, "state_dict": module.state_dict(), "step": train_step(copy.deepcopy(module))}


@torch.no_grad()
def saved_values():
    layer, attention, x = LAYERS["moe"]().eval(), LAYERS["routed_attention"]().eval(), tokens()
    with moe_gate.record(layer) as recording:
        layer(-x)
    with moe_gate.replay(layer, recording):
        replayed = layer(x)
    routing = moe_gate.route(x, layer.gate.weight, 2, return_logits=True, stats=True)
    rows, plan = moe_gate.dispatch(x, routing)
    cache = moe_gate.KeyValueCache(8)
    attention(x, cache=cache)
    return {
        "layer": layer,
        "recording": recording,
        "replayed": replayed,
        "routing": routing,
        "rows": rows,
        "plan": plan,
        "combined": moe_gate.combine(rows, plan),
        "stats": moe_gate.load_stats(recording.load),
        "rule": moe_gate.Rule(8, 2, "sigmoid", False, 2.5, 4, 2, 1, 30.0, True),
        "preset": moe_gate.PRESETS["deepseek-v3"],
        "attention": attention,
        "cache": copy.deepcopy(cache),
        "next token": attention(tokens(1), cache=cache),
    }


def saved_model():
    """A whole patched model, whose routers learn of the padding through its hooks."""
    model = stock_model("mixtral")
    moe_gate.patch(model, experts=True, **COEFFS)
    moe_gate.set_auxiliary_loss_scale(model, 3.0)
    return {"model": copy.deepcopy(model), "step": padded_step(model)}


def padded_step(model):
    output = model.train()(IDS, attention_mask=torch.arange(6) < torch.tensor([[6], [4]]), labels=IDS, use_cache=False)
    seen = {"loss": output.loss.detach(), "load": moe_gate.expert_load(model)}
    output.loss.backward()
    return seen | {"gradients": {name: each.grad for name, each in model.named_parameters() if ".gate." in name}}


@torch.no_grad()
def saved_generation():
    """A recording of the steps of `generate`, and a cache that holds padding and has been cropped."""
    model = stock_model("mixtral").eval()
    moe_gate.patch(model)
    with moe_gate.record(model) as recording:
        model.generate(IDS, attention_mask=torch.ones_like(IDS), min_new_tokens=3, max_new_tokens=3)
    attention, cache = LAYERS["normed_attention"]().eval(), moe_gate.KeyValueCache(8)
    attention(tokens(), torch.arange(6) >= torch.tensor([[0], [2]]), cache=cache)
    cache.crop(-1)
    saved = {"recording": recording, "joined": recording.joined().indices, "attention": attention}
    saved["cache"] = copy.deepcopy(cache)
    cache.crop(-2)
    return saved | {"after a crop": attention(tokens(1), cache=cache)}


def train_adapter(folder, steps, resume=None):
    """A LoRA adapter and a selection bias, trained by `Trainer`, which saves them after the last step."""
    import peft
    import transformers

    model = stock_model("deepseek_v3")
    moe_gate.patch(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["o_proj"]))
    settings = transformers.TrainingArguments(
        str(folder), max_steps=steps, learning_rate=0.05, lr_scheduler_type="constant", use_cpu=True, disable_tqdm=True
    )
    rows, callbacks = [{"input_ids": row, "labels": row} for row in IDS], [moe_gate.hf.BalancingCallback(0.05)]
    transformers.Trainer(model, settings, train_dataset=rows, callbacks=callbacks).train(resume)
    return model


@torch.no_grad()
def adapted_state(model):
    (bias,) = (tensor for name, tensor in model.state_dict().items() if name.endswith("correction_bias"))
    return {"bias": bias.clone(), "logits": model.eval()(IDS).logits}


def saved_adapter(folder):
    trained = adapted_state(train_adapter(folder, 2))
    files = read_files(folder / "checkpoint-2", leave_out=("README.md", "training_args.bin", "rng_state.pth"))
    resumed = adapted_state(train_adapter(folder, 3, str(folder / "checkpoint-2")))
    return {"files": files, "trained": trained, "resumed": resumed}


def model_for_adapter(name):
    """A patched model, or our own layer."""
    if name in BLOCKS:
        model = stock_model(name).eval()
        assert not moe_gate.patch(model, experts=True).skipped
        return model
    layer = moe("swiglu").eval()
    for key, tensor in layer.named_parameters():
        tensor.data.copy_(0.3 * waves(tensor.numel(), len(key)).view_as(tensor))
    return layer


@torch.no_grad()
def adapted_output(name, model):
    return model(IDS).logits if name in BLOCKS else model(tokens())


def saved_expert_adapters(folder):
    """For each kind of experts, the files of an adapter of their projections, and the output with it."""
    import peft

    saved, targets = {}, ["experts.gate_up_proj", "experts.down_proj"]
    for name in "mixtral", "gpt_oss", "llama4", "moe":
        config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=[], target_parameters=targets)
        model = peft.get_peft_model(model_for_adapter(name), config)
        model.save_pretrained(folder / name)
        saved[name] = {"files": read_files(folder / name, ("README.md",)), "output": adapted_output(name, model)}
    return saved


def read_files(folder, leave_out=()):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in leave_out}


def write_files(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def run_example(folder, flags):
    """The reports of a run of the training example."""
    (folder / "text").write_text(TEXT)
    paths = ["--out", folder, "--text", folder / "text", "--json", folder / "run.json"]
    flags = f"{EXAMPLE_FLAGS} --balancing loss-free --no-plots {flags}".split()
    runpy.run_path(str(EXAMPLES / "train_moe.py"))["main"]([*flags, *map(str, paths)])
    return json.loads((folder / "run.json").read_text())["reports"]


def run_parallel_example(folder, steps):
    """The losses of a run on one rank, by step. It needs a process group."""
    (folder / "text").write_text(TEXT)
    example = runpy.run_path(str(EXAMPLES / "train_parallel.py"))
    flags = [*f"{EXAMPLE_FLAGS} --dtype float32 --steps {steps}".split(), "--out", folder, "--text", folder / "text"]
    return example["train"](example["parse"](list(map(str, flags)), 1), torch.device("cpu"))


def saved_parallel_run(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    run_parallel_example(folder, 2)
    saved = {"files": read_files(folder / "step-2"), "resumed": run_parallel_example(folder, 4)}
    torch.distributed.destroy_process_group()
    return saved


def parameters(function):
    """Each one's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {p.default!r}") for p in found]


def public_names():
    """The parameters of each public function, class and method, and None for any other public name."""
    names = {}
    for package in moe_gate, moe_gate.nn, moe_gate.hf, moe_gate.ops:
        exported = [name for name, value in vars(package).items() if name[0] != "_" and not inspect.ismodule(value)]
        for name in getattr(package, "__all__", exported):
            value = getattr(package, name)
            names[f"{package.__name__}.{name}"] = parameters(value) if package is moe_gate and callable(value) else None
            if package is moe_gate and inspect.isclass(value):
                inherited = {*dir(nn.Module), *dir(tuple)} - {"forward"}
                for member in sorted({each for each in dir(value) if each[0] != "_"} - inherited):
                    found = getattr(value, member)
                    if issubclass(value, nn.Module) and not (inspect.isroutine(found) or isinstance(found, property)):
                        continue  # The default of an attribute, which an instance may as well hold itself.
                    names[f"moe_gate.{name}.{member}"] = parameters(found) if callable(found) else None
    return names


def load(version, name):
    packed = (folder_of(version) / f"{name}.pt.xz").read_bytes()
    return torch.load(io.BytesIO(lzma.decompress(packed)), weights_only=False)


def main(version):
    folder = folder_of(version).resolve()
    folder.mkdir()

    def save(name, value):
        with lzma.open(folder / f"{name}.pt.xz", "wb") as file:
            torch.save(value, file)

    sys.path.insert(0, str(EXAMPLES))
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Or a cache's unwritten rows would hold stray memory.
    for name in *LAYERS, *BLOCKS:
        save(name, saved_module(name))
    save("values", saved_values())
    save("model", saved_model())
    save("generation", saved_generation())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # Some checkpoints hold their own path.
        save("adapter", saved_adapter(Path()))
        save("expert_adapters", saved_expert_adapters(Path()))
        save("parallel", saved_parallel_run(Path()))
        run_example(Path(), "--steps 20")
        save("checkpoint", torch.load("checkpoint.pt"))
        resumed = run_example(Path(), "--steps 25 --resume")[-1]
    facts = {
        "names": public_names(),
        "presets": {name: dataclasses.astuple(preset) for name, preset in moe_gate.PRESETS.items()},
        "resumed": {key: resumed[key] for key in ("step", "loss", "validation_loss")},
    }
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
