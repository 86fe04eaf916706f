"""The sizes that are timed on each device. Of an operator's two, the second is usually ragged."""

from benchmarks.gallery import operators as gallery
from benchmarks.operators import convolution, depthwise, largest, linear, of_a_matrix, product

TITLES = {
    "new": "operators that PyTorch lacks, forward",
    "new-gradients": "the same with gradients",
    "layers": "layers that it has, with gradients",
    "sdpa": "attention beside PyTorch's own, forward",
    "sdpa-gradients": "the same attention with gradients",
    "others": "sorting and dropout",
}


def _on_a_cpu(single="float32"):
    new = [
        gallery.windowed(single, 1, 4, 2048, 64, window=256),
        gallery.windowed(single, 2, 3, 1100, 80, window=200),
        gallery.soft_capped(single, 1, 8, 1024, 64),
        gallery.soft_capped(single, 2, 2, 1100, 128),
        gallery.alibi(single, 1, 8, 1024, 64),
        gallery.alibi(single, 2, 3, 1100, 80),
        gallery.neighbourhood(single, 1, 2, 56, 56, 32, size=7),
        gallery.neighbourhood(single, 2, 4, 27, 35, 32, size=5),
        gallery.cross_entropy(single, 1024, 128, 16384),
        gallery.cross_entropy(single, 500, 256, 30522),
        gallery.kernel_sum(4096, 4096, 3, 1),
        gallery.kernel_sum(3000, 5001, 2, 4),
        gallery.selective_scan(2, 1024, 512, 16),
        gallery.selective_scan(3, 500, 360, 16),
        gallery.deformable(single, 2, 64, 56, 64),
        gallery.deformable(single, 3, 100, 25, 120),
        gallery.sparse_times_dense(16384, 262144, 64),
        gallery.sparse_times_dense(19717, 108365, 100),
        gallery.segment_softmax(32768, 524288, 8),
        gallery.segment_softmax(100003, 1166243, 1),
        gallery.four_bits(single, 1, 4096, 4096),
        gallery.four_bits(single, 7, 2560, 6900),
    ]
    layers = [
        product(single, 1024, 1024, 1024),
        product(single, 197, 64, 197, batch=(48,)),
        linear(single, 1000, 768, 3072, "gelu"),
        convolution(single, 8, 64, 56, 64, 3),
        convolution(single, 6, 120, 27, 250, 3, 2),
        depthwise(single, 8, 144, 56, 3),
        of_a_matrix("softmax", single, 4096, 1024),
        of_a_matrix("softmax", single, 100, 50257),
        of_a_matrix("layer norm", single, 4096, 768),
        of_a_matrix("rms norm", single, 1001, 2560),
        of_a_matrix("sum of squares", single, 2048, 2048),
        of_a_matrix("sums of columns", single, 5003, 1000),
        gallery.embedding_bag(single, 100000, 64, 4096, 131072),
        gallery.embedding_bag(single, 30522, 100, 1000, 50001),
    ]
    attention = [
        gallery.attention(single, 2, 8, 512, 64),
        gallery.attention(single, 4, 12, 197, 64),
        gallery.attention(single, 1, 4, 2048, 64, causal=True),
        gallery.attention(single, 2, 3, 1100, 80, causal=True),
        gallery.attention(single, 1, 8, 1024, 128, causal=True, key_heads=2),
        gallery.attention(single, 1, 14, 777, 64, causal=True, key_heads=2),
        gallery.attention(single, 1, 16, 4096, 128, key_heads=4, queries=1),
        gallery.attention(single, 3, 14, 3001, 64, key_heads=2, queries=1),
    ]
    others = [
        largest(single, 256, 1024),
        largest(single, 1, 500009),
        largest(single, 16, 50257, k=50),
        largest(single, 4096, 64, k=8),
        gallery.dropout(single, 2, 8, 512, 64),
        gallery.dropout(single, 2, 8, 512, 64)._replace(trains=True, note="with gradients"),
    ]
    return new, layers, attention, others


def _on_a_gpu(half="float16", brain="bfloat16"):
    new = [
        gallery.windowed(brain, 1, 8, 8192, 128, window=1024),
        gallery.windowed(half, 3, 12, 3001, 64, window=500),
        gallery.soft_capped(brain, 2, 16, 4096, 128),
        gallery.soft_capped(half, 3, 12, 3001, 64),
        gallery.alibi(brain, 2, 16, 4096, 128),
        gallery.alibi(half, 3, 12, 3001, 64),
        gallery.neighbourhood(brain, 32, 4, 56, 56, 32, size=7),
        gallery.neighbourhood(half, 24, 8, 27, 35, 32, size=5),
        gallery.cross_entropy(brain, 8192, 1024, 32768),
        gallery.cross_entropy(brain, 6000, 768, 50257),
        gallery.kernel_sum(16384, 16384, 3, 1),
        gallery.kernel_sum(15000, 25001, 2, 4),
        gallery.selective_scan(2, 2048, 1536, 16, doubling=True),
        gallery.selective_scan(7, 1000, 720, 16, doubling=True),
        gallery.deformable("float32", 16, 64, 56, 64),
        gallery.deformable("float32", 8, 200, 25, 120),
        gallery.sparse_times_dense(65536, 4194304, 128),
        gallery.sparse_times_dense(89250, 899756, 100),
        gallery.segment_softmax(262144, 8388608, 8),
        gallery.segment_softmax(1000003, 11662430, 1),
        gallery.four_bits(half, 1, 8192, 28672),
        gallery.four_bits(brain, 13, 4096, 11000),
    ]
    layers = [
        product(brain, 4096, 4096, 4096),
        product(half, 197, 64, 197, batch=(768,)),
        linear(brain, 8000, 768, 3072, "gelu"),
        convolution(half, 64, 64, 56, 64, 3, 1, "nhwc"),
        convolution(brain, 50, 120, 27, 248, 3, 2, "nhwc"),
        depthwise(half, 64, 144, 56, 3),
        of_a_matrix("softmax", "float32", 32768, 1024),
        of_a_matrix("softmax", brain, 2048, 50257),
        of_a_matrix("layer norm", brain, 32768, 768),
        of_a_matrix("rms norm", half, 16001, 2560),
        of_a_matrix("sum of squares", "float32", 8192, 8192),
        of_a_matrix("sums of columns", "float32", 50003, 1000),
        gallery.embedding_bag("float32", 1000000, 128, 65536, 2097152),
        gallery.embedding_bag("float32", 30522, 100, 20000, 1000001),
    ]
    attention = [
        gallery.attention(brain, 8, 16, 2048, 64),
        gallery.attention(half, 256, 12, 197, 64),
        gallery.attention(brain, 2, 16, 4096, 128, causal=True),
        gallery.attention(half, 3, 12, 3001, 64, causal=True),
        gallery.attention(brain, 1, 32, 4096, 128, causal=True, key_heads=8),
        gallery.attention(half, 4, 14, 2777, 64, causal=True, key_heads=2),
        gallery.attention(brain, 8, 32, 8192, 128, key_heads=8, queries=1),
        gallery.attention(half, 3, 14, 30001, 64, key_heads=2, queries=1),
    ]
    others = [
        largest("float32", 4096, 4096),
        largest("float32", 1, 10000019),
        largest(brain, 256, 50257, k=50),
        largest("float32", 65536, 64, k=8),
        gallery.dropout(brain, 8, 16, 2048, 64),
        gallery.dropout(brain, 8, 16, 2048, 64)._replace(trains=True, note="with gradients"),
    ]
    return new, layers, attention, others


def _trained(cases):
    return [case._replace(trains=True) for case in cases]


def selected(device, names):
    """The cases by their rows' titles. Each of `names` is a key of `TITLES`, or a part of the cases' labels."""
    new, layers, attention, others = _on_a_gpu() if device == "cuda" else _on_a_cpu()
    suites = new, _trained(new), _trained(layers), attention, _trained(attention), others
    rows = dict(zip(TITLES, suites, strict=True))
    words = [name.lower() for name in names if name not in TITLES] or [""]
    return {
        TITLES[row]: [case for case in rows[row] if any(word in case.label.lower() for word in words)]
        for row in [name for name in TITLES if name in names] or TITLES
    }


def large_cases(device):
    """Those whose intermediates would be huge, each with its number of them."""
    dtype = "bfloat16" if device == "cuda" else "float32"
    cases = gallery.attention(dtype, 1, 2, 16384, 64, causal=True), gallery.cross_entropy(dtype, 8192, 256, 32768)
    return zip(_trained(cases), [2 * 16384**2, 8192 * 32768], strict=True)
