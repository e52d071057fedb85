"""Quantised weights made of random codes, and a layer on them with its loop in float64."""

import torch
import torch.nn.functional as F
from expert_cases import Layer, adapted, make_layer
from layers import kept_of

from moe_gate import QuantizedWeight
from moe_gate.formats import scales_shape
from moe_gate.reference.experts import as_activation

FORMATS = ["fp8", "mxfp4", "int4"]
FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_weight(name, experts, outputs, inputs, *, device="cpu", dtype=torch.bfloat16, halves=False, seed=0):
    """Small codes, and scales that are powers of two from 1/64 to 1/16, so that products of integers are exact."""
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.randint(-6, -3, (experts, *scales_shape(name, outputs, inputs, halves)), generator=generator)
    if name == "fp8":
        data, scales = torch.randint(-4, 5, (experts, outputs, inputs), generator=generator).to(FP8), exponents.exp2()
    else:
        data = torch.randint(256, (experts, outputs, inputs // 2), generator=generator).to(torch.uint8)
        scales = (exponents + 127).to(torch.uint8)
    if name == "int4":
        data, scales = data.view(torch.int32), exponents.exp2().to(dtype)
    return QuantizedWeight(data.to(device), scales.to(device), halves=halves)


def expanded(weight):
    """The formats once more, weight by weight, in float64."""
    data, scales, (_, outputs, inputs) = weight.data.cpu(), weight.scales.cpu(), weight.shape
    scales = scales.double() if scales.itemsize > 1 else 2.0 ** (scales.view(torch.uint8).double() - 127)
    rows, columns = torch.arange(outputs), torch.arange(inputs)
    if weight.format == "fp8":
        half = outputs // 2 if weight.halves else outputs
        rows = rows % half // 128 + rows // half * -(-half // 128)
        return (data.double() * scales[:, rows][..., columns // 128]).to(weight.device)
    codes = data.flatten(2).view(torch.uint8)[..., columns // 2].long() >> columns % 2 * 4 & 15
    values = codes - 8 if weight.format == "int4" else E2M1[codes]
    return (values * scales[..., columns // 32]).to(weight.device)


def as_e4m3(rows):
    """With a scale for each 128 inputs. The gradient passes straight through."""
    parts = []
    for part in rows.detach().float().split(128, -1):
        peak = part.abs().amax(-1, keepdim=True).clamp(min=1e-30)
        parts.append((part * (torch.tensor(448.0) / peak)).to(FP8).double() * peak / 448)
    return rows + (torch.cat(parts, -1) - rows).detach()


class QuantizedLayer(Layer):
    def loop(self):
        def rounded(values):
            return values + (values.to(self.x.dtype).double() - values).detach()

        def project(rows, weight, matrices, expert):
            return F.linear(as_e4m3(rows) if getattr(weight, "format", None) == "fp8" else rows, matrices[expert])

        up, down = (each.double() if isinstance(each, torch.Tensor) else expanded(each) for each in self[2:4])
        x, y = self.x.double(), torch.zeros_like(self.x).double() + 0 * sum(t[:0].sum() for t in self.leaves)
        for expert in self.routing.indices[kept_of(self.routing)].unique().tolist():
            token, slot = ((self.routing.indices == expert) & kept_of(self.routing)).nonzero(as_tuple=True)
            weight = self.weights[token, slot, None].double()
            up_bias, down_bias = (0 if each is None else each[expert].double() for each in self[4:6])
            inner = rounded(project(x[token], self.up_proj, up, expert) + adapted(x[token], self.up_lora, expert))
            inner = as_activation(self.activation)((weight * inner if self.weigh_inputs else inner) + up_bias)
            rows = (
                project(rounded(inner), self.down_proj, down, expert)
                + adapted(inner, self.down_lora, expert)
                + down_bias
            )
            y = y.index_add(0, token, rows if self.weigh_inputs else weight * rows)
        return y


def quantized_layer(place, routing, name, hidden=160, intermediate=96, *, down=..., halves=None, **options):
    """`down` is the format of the down projection if that differs, or None for 16 bits."""
    layer = make_layer(place, routing, hidden, intermediate, **options)
    activation, settings = as_activation(layer.activation), {"device": place.device, "dtype": layer.x.dtype}
    halves = name == "fp8" and activation.gated and not activation.interleaved if halves is None else halves
    with torch.no_grad():
        layer.x.clamp_(-3.5, 3.5)[:, ::32] = layer.x[:, ::32] * 0 + 3.5  # With this peak, e4m3 holds quarters exactly.
    up_proj = random_weight(name, *layer.up_proj.shape, halves=halves, seed=2, **settings)
    down = name if down is ... else down
    down_proj = random_weight(down, *layer.down_proj.shape, seed=3, **settings) if down else layer.down_proj
    return QuantizedLayer(*layer._replace(up_proj=up_proj, down_proj=down_proj))
