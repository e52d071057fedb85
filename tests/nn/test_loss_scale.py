"""A backward pass trains the auxiliary losses at a scale that was stated, or raises."""

import copy
import pickle

import pytest
import torch
from gate_models import CHECKPOINTS, COEFFS, Model, assert_same, backward, step, step_by_hand, tokens
from hypothesis import given
from hypothesis import strategies as st

import moe_gate

NOT_STATED = r"add_auxiliary_losses.*BalancingCallback.*set_auxiliary_loss_scale"


def plain_step(model, x, scale=1.0):
    """Without `add_auxiliary_losses`. Returns the gradients."""
    return backward(model, x, model(x).square().mean(), scale)[1:]


@pytest.mark.parametrize("checkpointing", CHECKPOINTS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_stated_scale_serves_one_pass(checkpointing, compiled):
    model, x = Model(["mixtral"], checkpointing, z_coeff=0.5), tokens(2, 9)
    wanted = step_by_hand(model, x, scale=65536)[1:]
    if compiled:
        torch.compiler.reset()
        model.compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=NOT_STATED):
            plain_step(model, x)
        assert_same(step(model, x, scale=65536)[1:], wanted)
    moe_gate.set_auxiliary_loss_scale(model, 65536)
    assert_same(plain_step(model, x, 65536), wanted)


@given(st.lists(st.tuples(st.sampled_from(["add", "set", "plain", "copy"]), st.sampled_from([0.125, 3, 65536]))))
def test_any_history_gives_the_right_gradients_or_raises(history):
    model, x, fixed = Model(["mixtral"], **COEFFS), tokens(2, 9), None
    for action, scale in history:
        if action == "add":
            assert_same(step(model, x, scale=scale)[1:], step_by_hand(model, x, scale=scale)[1:])
        elif action == "set":
            moe_gate.set_auxiliary_loss_scale(model, fixed := scale)
        elif action == "copy":
            model.blocks = pickle.loads(pickle.dumps(copy.deepcopy(model.blocks)))
        elif fixed is None:
            with pytest.raises(RuntimeError, match=NOT_STATED):
                plain_step(model, x)
        else:
            assert_same(plain_step(model, x, fixed), step_by_hand(model, x, scale=fixed)[1:])


def test_a_scale_does_not_outlive_a_pass_that_raised():
    model, x = Model(**COEFFS), tokens(2, 9)
    output = model(x)
    output.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        moe_gate.add_auxiliary_losses(model, output.sum()).backward()
    with pytest.raises(RuntimeError, match=NOT_STATED):
        plain_step(model, x)


def test_a_result_that_is_dropped_or_a_second_model_states_nothing():
    model, other, x = Model(**COEFFS), Model(**COEFFS), tokens(2, 9)
    moe_gate.add_auxiliary_losses(model, loss := model(x).sum())
    with pytest.raises(RuntimeError, match=NOT_STATED):
        loss.backward()
    with pytest.raises(RuntimeError, match=NOT_STATED):
        moe_gate.add_auxiliary_losses(model, model(x).sum() + other(x).sum()).backward()


def test_a_scale_may_be_set_between_forward_and_backward():
    model, x = Model(**COEFFS), tokens(2, 9)
    loss = model(x).square().mean()
    moe_gate.set_auxiliary_loss_scale(model, 0.25)
    assert_same(backward(model, x, loss, 0.25)[1:], step_by_hand(model, x, scale=0.25)[1:])


def test_evaluation_mode_has_no_losses_to_add_or_to_scale():
    model, x = Model(**COEFFS).eval(), tokens(2, 9)
    assert_same(plain_step(model, x), plain_step(Model(), x))
    with pytest.raises(ValueError, match=r"call model.train\(\)"):
        step(model, x)
    with torch.no_grad():
        assert moe_gate.add_auxiliary_losses(model, loss := model(x).sum()) == loss


@pytest.mark.parametrize("checkpointing", CHECKPOINTS)
def test_an_earlier_step_does_not_hide_evaluation_mode(checkpointing):
    model, x = Model(["mixtral"], checkpointing, z_coeff=0.5), tokens(2, 9)
    step(model, x)
    with pytest.raises(ValueError, match=r"call model.train\(\)"):
        step(model.eval(), x)


def test_a_hook_that_divides_the_losss_gradient_divides_the_auxiliary_ones():
    model, x = Model(**COEFFS), tokens(2, 9)
    loss = model(x).square().mean()
    loss.register_hook(lambda grad: grad / 8)
    got = backward(model, x, moe_gate.add_auxiliary_losses(model, loss), 2.0)
    assert_same(got, step_by_hand(model, x, scale=0.25))


class Engine(torch.nn.Module):
    """Has the hooks of DeepSpeed's engine, under the same names, for 8 accumulation steps."""

    def __init__(self, module):
        super().__init__()
        self.module, self.runs_backward = module, False

        def prologue(module, args):
            self.runs_backward = False

        prologue.__module__ = "deepspeed.runtime.engine"
        module.register_forward_pre_hook(prologue)

    def forward(self, x):
        output = self.module(x)
        output.register_hook(self._backward_prologue_per_tensor)
        return output

    def _backward_prologue_per_tensor(self, grad):
        return grad if self.runs_backward else grad / 8

    def backward(self, loss):
        self.runs_backward = True
        (loss / 8).backward()


@pytest.mark.parametrize("by_engine", [False, True], ids=["loss.backward", "engine.backward"])
@pytest.mark.parametrize("inner", [False, True])
def test_deepspeeds_division_reaches_the_auxiliary_gradients(by_engine, inner):
    model, x = Model(**COEFFS), tokens(2, 9)
    wanted, engine = step_by_hand(model, x, scale=1 / 8)[2:], Engine(model)
    loss = moe_gate.add_auxiliary_losses(model if inner else engine, engine(x).square().mean())
    (engine.backward if by_engine else torch.Tensor.backward)(loss)
    assert_same([each.grad for each in model.parameters()], wanted)


@pytest.mark.parametrize("fixed", [False, True])
def test_func_grad_gives_the_gradients_of_backward_and_counts_the_load(fixed):
    model, x = Model(**COEFFS), tokens(2, 9)
    wanted = step_by_hand(model, x, scale=0.25)[2:]
    if fixed:
        moe_gate.set_auxiliary_loss_scale(model, 0.25)

    def loss(parameters):
        task = torch.func.functional_call(model, parameters, x.detach()).square().mean()
        return 0.25 * (task if fixed else moe_gate.add_auxiliary_losses(model, task))

    assert_same(torch.func.grad(loss)(dict(model.named_parameters())).values(), wanted)
    assert model.gates[0].load.sum() == 36
    assert bool(moe_gate.auxiliary_losses(model)["z"].any()) == fixed


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients():
    model, samples = Model(["mixtral"], z_coeff=0.5), tokens(3, 9).detach()
    moe_gate.set_auxiliary_loss_scale(model, 1)
    gradient = torch.func.grad(lambda parameters, x: torch.func.functional_call(model, parameters, x).square().mean())
    got = torch.vmap(gradient, (None, 0))(dict(model.named_parameters()), samples)
    assert model.gates[0].load.sum() == 54
    for place, x in enumerate(samples):
        assert_same([each[place] for each in got.values()], step_by_hand(model, x)[2:])


BY_HAND = {
    "balance": ("balance_coeff", moe_gate.Routing.balance_loss),
    "z": ("z_coeff", moe_gate.Routing.z_loss),
    "global": ("balance_coeff", moe_gate.global_balance_loss),
    "sequence": ("sequence_balance_coeff", lambda routing: moe_gate.sequence_balance_loss(routing, "softmax")),
}


@pytest.mark.parametrize(
    ("name", "road"),
    [(name, road) for name in BY_HAND for road in ("plain", "non-reentrant")]
    + [(name, road) for name in ("balance", "z") for road in ("reentrant", "compiled")],
)
def test_a_loss_with_a_coefficient_can_be_logged_by_hand_but_not_added(name, road):
    coefficient, by_hand = BY_HAND[name]
    gate, x = moe_gate.TopKGate(64, 8, 2, stats=True, return_logits=True), tokens(2, 9)
    wanted = by_hand(gate(x))
    setattr(gate, coefficient, 1.0)
    moe_gate.set_auxiliary_loss_scale(gate, 1)
    if road == "compiled":
        torch.compiler.reset()
        gate.compile(backend="aot_eager", fullgraph=True)
    run = CHECKPOINTS.get(road, CHECKPOINTS["plain"])

    routing = moe_gate.Routing(*run(gate, x))
    assert_same([by_hand(routing)], [wanted])
    (0 * routing.weights.sum()).backward()
    assert_same([gate.weight.grad], torch.autograd.grad(wanted, gate.weight))
    routing = moe_gate.Routing(*run(gate, x))
    with pytest.raises(RuntimeError, match="added by hand although its gate has a coefficient"):
        (routing.weights.sum() + by_hand(routing)).backward()


def test_a_loss_without_its_coefficient_is_added_by_hand_beside_the_others():
    gate, x = moe_gate.TopKGate(64, 8, 2, stats=True), tokens(2, 9)
    routing = gate(x)
    wanted = torch.autograd.grad(routing.balance_loss() + routing.z_loss(), gate.weight)
    gate.z_coeff = 1.0
    routing = gate(x)
    moe_gate.add_auxiliary_losses(gate, 0 * routing.weights.sum() + routing.balance_loss()).backward()
    assert_same([gate.weight.grad], wanted)
    gate.stats = False
    with pytest.raises(ValueError, match="stats=True"):
        gate(x).z_loss()


def test_two_results_in_one_backward_pass_need_one_scale_unless_each_follows_its_own_forward_pass():
    model, batches = Model(["mixtral"], z_coeff=0.5), (tokens(2, 9), tokens(2, 9, seed=1))
    first, second = (step_by_hand(model, x)[2:] for x in batches)

    def gradients(losses, factor):
        model.zero_grad()
        one, other = (moe_gate.add_auxiliary_losses(model, loss) for loss in losses)
        (one + factor * other).backward()
        return [each.grad for each in model.parameters()]

    def losses():
        return (model(x).square().mean() for x in batches)

    assert_same(gradients(losses(), 3), [a + 3 * b for a, b in zip(first, second, strict=True)])
    assert_same(gradients(list(losses()), 1), [a + b for a, b in zip(first, second, strict=True)])
    with pytest.raises(RuntimeError, match="call it once, on the sum"):
        gradients(list(losses()), 3)
