"""The shapes that are timed. Each suite has some that are ragged."""

from benchmarks.operators import adder, convolution, depthwise, linear, of_a_matrix, per_sample, product

SUITES = {
    "half-products": [
        product("bfloat16", 4096, 4096, 4096),
        product("float16", 2048, 2048, 2048),
        product("float16", 3000, 2999, 3001),
        linear("bfloat16", 8192, 768, 2304, "bias"),
        linear("bfloat16", 8192, 768, 3072, "gelu"),
        linear("bfloat16", 8192, 3072, 768, "residual"),
        linear("float16", 6304, 1024, 4096, "gelu"),
        product("bfloat16", 16, 8192, 8192),
        product("float16", 256, 256, 65536),
        product("bfloat16", 1024, 1024, 64, batch=(96,)),
        product("float16", 197, 64, 197, batch=(768,)),
    ],
    "half-convolutions": [
        convolution("float16", 64, 3, 224, 64, 7, 2, trains=True),
        convolution("float16", 64, 64, 56, 64, 3, 1, "nhwc", trains=True),
        convolution("float16", 64, 64, 56, 256, 1, 1, "nhwc", trains=True),
        convolution("bfloat16", 64, 128, 56, 128, 3, 2, "nhwc", trains=True),
        convolution("bfloat16", 64, 128, 28, 128, 3, 1, trains=True),
        convolution("float16", 64, 512, 28, 1024, 1, 2, "nhwc", trains=True),
        convolution("bfloat16", 64, 256, 14, 256, 3, 1, "nhwc", trains=True),
        convolution("float16", 64, 1024, 14, 256, 1, 1, trains=True),
        convolution("float16", 64, 512, 7, 512, 3, 1, "nhwc", trains=True),
        convolution("float16", 50, 256, 19, 256, 3, 1, trains=True),
    ],
    "float32": [
        product("float32", 4096, 4096, 4096),
        product("float32", 2048, 2048, 2048),
        product("float32", 3000, 2999, 3001),
        product("float32", 512, 512, 512, batch=(32,)),
        linear("float32", 8192, 768, 3072, "gelu"),
        convolution("float32", 32, 64, 56, 64, 3),
        convolution("float32", 32, 128, 28, 128, 3),
        convolution("float32", 32, 256, 28, 256, 3, 2),
        convolution("float32", 32, 1024, 14, 256, 1),
        convolution("float32", 32, 192, 30, 192, 3, trains=True),
    ],
    "memory-bound": [
        of_a_matrix("sum", "float32", 8192, 8192),
        of_a_matrix("sum of squares", "bfloat16", 10007, 5003),
        of_a_matrix("sums of rows", "float32", 32768, 2048),
        of_a_matrix("sums of columns", "float32", 65536, 768),
        of_a_matrix("softmax", "float32", 32768, 1024),
        of_a_matrix("softmax", "bfloat16", 2048, 50257),
        of_a_matrix("layer norm", "bfloat16", 32768, 768),
        of_a_matrix("rms norm", "float16", 16384, 4096),
        of_a_matrix("transpose", "float32", 8192, 8192),
        of_a_matrix("transpose", "float16", 10007, 5003),
        depthwise("float32", 64, 128, 56, 3),
        depthwise("float16", 64, 144, 57, 5, 2),
    ],
    "new-operators": [
        adder("float32", 32, 32, 16, 32),
        adder("float32", 10, 60, 15, 72),
        depthwise("float32", 32, 128, 56, 31, trains=True),
        depthwise("float16", 32, 384, 27, 13, trains=True),
        per_sample("float16", 16, 128, 64, 128),
        per_sample("float32", 12, 96, 33, 80),
    ],
}


def selected(names):
    return {name: SUITES[name] for name in names}
