"""Image pipelines with the same schedule in tex and in Halide: tiles of 256 × 32, their producers inside them."""

from functools import partial

import halide
import numpy as np

import tex
from benchmarks.cpu.case import arrays_for, checked
from tex import te

HEIGHT, WIDTH = 1536, 2560
LANES = tex.target.Target("c").instruction_set.vector_bits // 32
# Halide turns a division by a constant into a product, which rounds differently. Here both multiply.
THIRD, TWELFTH, SENSITIVITY = np.float32([1 / 3, 1 / 12, 0.04]).tolist()

# Each pipeline is written once. `stage(rule, margin)` is a stored image, which is that much larger than the result.


def blur(image, stage):
    across = stage(lambda y, x: (image(y, x) + image(y, x + 1) + image(y, x + 2)) * THIRD, (2, 0))
    return stage(lambda y, x: (across(y, x) + across(y + 1, x) + across(y + 2, x)) * THIRD, (0, 0))


def unsharp(image, stage):
    def smoothed(at):
        return 0.375 * at(2) + 0.25 * (at(1) + at(3)) + 0.0625 * (at(0) + at(4))

    down = stage(lambda y, x: smoothed(lambda tap: image(y + tap, x)), (0, 4))
    return stage(lambda y, x: 2 * image(y + 2, x + 2) - smoothed(lambda tap: down(y, x + tap)), (0, 0))


def harris(image, stage):
    def slope(at):
        return (at(2, 0) - at(0, 0) + 2 * (at(2, 1) - at(0, 1)) + at(2, 2) - at(0, 2)) * TWELFTH

    dy = stage(lambda y, x: slope(lambda a, b: image(y + a, x + b)), (2, 2))
    dx = stage(lambda y, x: slope(lambda a, b: image(y + b, x + a)), (2, 2))

    def response(y, x):
        def window(f, g):
            first, *others = (f(y + a, x + b) * g(y + a, x + b) for a in range(3) for b in range(3))
            return sum(others, first)

        xx, yy, xy = window(dx, dx), window(dy, dy), window(dx, dy)
        return xx * yy - xy * xy - SENSITIVITY * (xx + yy) * (xx + yy)

    return stage(response, (0, 0))


def in_tex(pipeline):
    Image = te.placeholder((HEIGHT + 4, WIDTH + 4), name="Image")
    Out = pipeline(Image, lambda rule, margin: te.compute((HEIGHT + margin[0], WIDTH + margin[1]), rule))
    s = te.create_schedule(Out.op)
    rows, tile, _, x = s[Out].tile(*Out.op.axis, 32, 256)
    s[Out].parallel(rows)
    s[Out].vectorize(s[Out].split(x, LANES)[1])
    for stage in s.stages[1:-1]:
        stage.compute_at(s[Out], tile)
        stage.vectorize(stage.split(stage.op.axis[1], LANES)[1])
    return tex.build(s, [Image, Out]), [Image, Out]


def in_halide(pipeline):
    image, stages = halide.ImageParam(halide.Float(32), 2), []
    x, y, xi, yi = map(halide.Var, ["x", "y", "xi", "yi"])

    def stage(rule, _):
        stages.append(func := halide.Func())
        func[x, y] = rule(y, x)
        return lambda y, x: func[x, y]

    pipeline(lambda y, x: image[x, y], stage)
    *producers, out = stages
    out.tile(x, y, xi, yi, 256, 32).vectorize(xi, LANES).parallel(y)
    for func in producers:
        func.compute_at(out, x).vectorize(x, LANES)
    return out.compile_to_callable([image], halide.get_host_target())


def cases():
    for pipeline in (blur, unsharp, harris):
        func, tensors = in_tex(pipeline)
        image, ours, theirs = arrays_for([*tensors, tensors[-1]])
        run, peer = partial(func, *map(tex.nd.from_dlpack, (image, ours))), partial(in_halide(pipeline), image, theirs)
        run()
        peer()
        yield checked(pipeline.__name__, run, ours, {"Halide": theirs.copy}, 0, [image])._replace(
            peers={"Halide": peer}
        )
