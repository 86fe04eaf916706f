"""Operators, each a plain `te.compute`, and readable schedules for them."""

from tex.base.lazy_imports import export
from tex.topi import (
    cuda as cuda,
    generic as generic,
    image as image,
    nn as nn,
    tag as tag,
    testing as testing,
    utils as utils,
    vision as vision,
    x86 as x86,
)
from tex.topi.ops.cumulative import cumprod as cumprod, cumsum as cumsum
from tex.topi.ops.einstein import einsum as einsum
from tex.topi.ops.elementwise import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    add as add,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atanh as atanh,
    bitwise_and as bitwise_and,
    bitwise_not as bitwise_not,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    cast as cast,
    ceil as ceil,
    clip as clip,
    cos as cos,
    cosh as cosh,
    divide as divide,
    elemwise_sum as elemwise_sum,
    equal as equal,
    erf as erf,
    exp as exp,
    floor as floor,
    floor_divide as floor_divide,
    floor_mod as floor_mod,
    full as full,
    full_like as full_like,
    greater as greater,
    greater_equal as greater_equal,
    identity as identity,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    left_shift as left_shift,
    less as less,
    less_equal as less_equal,
    log as log,
    log2 as log2,
    log10 as log10,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    mod as mod,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    power as power,
    reinterpret as reinterpret,
    right_shift as right_shift,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from tex.topi.ops.indexing import (
    arange as arange,
    gather as gather,
    gather_nd as gather_nd,
    one_hot as one_hot,
    sequence_mask as sequence_mask,
    take as take,
    trilu as trilu,
)
from tex.topi.ops.joining import (
    concatenate as concatenate,
    meshgrid as meshgrid,
    repeat as repeat,
    split as split,
    stack as stack,
    tile as tile,
)
from tex.topi.ops.linear import matmul as matmul, tensordot as tensordot
from tex.topi.ops.movement import (
    broadcast_to as broadcast_to,
    expand_dims as expand_dims,
    expand_like as expand_like,
    flip as flip,
    reshape as reshape,
    sliding_window as sliding_window,
    squeeze as squeeze,
    strided_slice as strided_slice,
    transpose as transpose,
)
from tex.topi.ops.nn.blocked import layout_transform as layout_transform
from tex.topi.ops.nn.convolution import conv2d_nchw as conv2d_nchw
from tex.topi.ops.nn.exponentials import logsumexp as logsumexp
from tex.topi.ops.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    collapse_sum as collapse_sum,
    max as max,
    min as min,
    prod as prod,
    sum as sum,
)
from tex.topi.ops.scattering import scatter_nd as scatter_nd
from tex.topi.ops.sorting import argsort as argsort, sort as sort, topk as topk
from tex.topi.ops.statistics import mean as mean, variance as variance

fast_erf = erf
fast_exp = exp
fast_tanh = tanh

export(__name__)
for _namespace in cuda, generic, image, nn, testing, utils, vision, x86:
    export(_namespace.__name__)
