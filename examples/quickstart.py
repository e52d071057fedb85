"""Routes a batch through a Qwen3-sized gate, checks the result, and trains the gate to balance its load."""

import torch

import moe_gate

HIDDEN, EXPERTS, TOP_K, TOKENS = 2048, 128, 8, 1024

# On a GPU the first call compiles the kernels. CPUs are quicker in float32.
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)
gate = moe_gate.TopKGate(HIDDEN, EXPERTS, TOP_K, device=device, dtype=dtype)
print(f"{gate} on {device}")

# Hidden states share a direction, as real ones do, so an untrained gate favours a few experts.
x = (torch.randn(TOKENS, HIDDEN) + 0.5 * torch.randn(HIDDEN)).to(device, dtype)

with torch.no_grad():
    routing = gate(x)
    expected = (x.double() @ gate.weight.double().T).topk(TOP_K)

print("\nThe first token's experts:", routing.indices[0].tolist())
print("and their weights:        ", [round(weight, 3) for weight in routing.weights[0].tolist()])
agreeing = (routing.indices == expected.indices).all(-1).sum()
error = (routing.weights - expected.values.softmax(-1)).abs().max()
print(f"{agreeing} of {TOKENS} tokens get the same experts as in float64; weights differ by at most {error:.0e}.")

print(f"\nTraining on the balance loss. A fair share is {TOKENS * TOP_K // EXPERTS} tokens for each expert.")
optimizer = torch.optim.SGD(gate.parameters(), lr=0.05)
for step in range(31):
    routing = moe_gate.route(x, gate.weight, TOP_K, stats=True)
    loss = routing.balance_loss()
    if step % 10 == 0:
        busiest = routing.indices.flatten().bincount().max()
        print(f"step {step:2}: balance loss {loss.item():.3f}, the busiest expert has {busiest} tokens")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
