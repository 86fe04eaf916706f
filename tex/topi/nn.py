"""The operators of neural networks, under TVM's names."""

from tex.topi.ops.linear import batch_matmul as batch_matmul, bilinear as bilinear, nn_matmul
from tex.topi.ops.movement import depth_to_space as depth_to_space, flatten as flatten, space_to_depth as space_to_depth
from tex.topi.ops.nn.attention import attention as attention
from tex.topi.ops.nn.blocked import (
    conv2d_NCHWc as conv2d_NCHWc,
    dense_pack as dense_pack,
    unpack_NCHWc_to_nchw as unpack_NCHWc_to_nchw,
)
from tex.topi.ops.nn.convolution import (
    conv as conv,
    conv1d as conv1d,
    conv1d_ncw as conv1d_ncw,
    conv1d_nwc as conv1d_nwc,
    conv2d_hwcn as conv2d_hwcn,
    conv2d_nchw as conv2d_nchw,
    conv2d_nhwc as conv2d_nhwc,
    conv3d_ncdhw as conv3d_ncdhw,
    conv3d_ndhwc as conv3d_ndhwc,
    depthwise_conv2d_nchw as depthwise_conv2d_nchw,
    depthwise_conv2d_nhwc as depthwise_conv2d_nhwc,
    group_conv1d_ncw as group_conv1d_ncw,
    group_conv1d_nwc as group_conv1d_nwc,
    group_conv2d_nchw as group_conv2d_nchw,
    group_conv2d_nhwc as group_conv2d_nhwc,
    locally_connected as locally_connected,
)
from tex.topi.ops.nn.deformable import (
    deformable_conv2d_nchw as deformable_conv2d_nchw,
    deformable_conv2d_nhwc as deformable_conv2d_nhwc,
)
from tex.topi.ops.nn.exponentials import log_softmax as log_softmax, softmax as softmax
from tex.topi.ops.nn.layers import (
    dense as dense,
    gelu as gelu,
    leaky_relu as leaky_relu,
    prelu as prelu,
    relu as relu,
    scale_shift_nchw as scale_shift_nchw,
    scale_shift_nhwc as scale_shift_nhwc,
)
from tex.topi.ops.nn.normalization import (
    batch_norm as batch_norm,
    group_norm as group_norm,
    instance_norm as instance_norm,
    layer_norm as layer_norm,
    lrn as lrn,
    rms_norm as rms_norm,
)
from tex.topi.ops.nn.pooling import (
    adaptive_pool as adaptive_pool,
    adaptive_pool1d as adaptive_pool1d,
    adaptive_pool3d as adaptive_pool3d,
    global_pool as global_pool,
    pool1d as pool1d,
    pool2d as pool2d,
    pool3d as pool3d,
    pool_grad as pool_grad,
)
from tex.topi.ops.nn.recurrent import lstm as lstm
from tex.topi.ops.nn.resampling import upsampling as upsampling, upsampling3d as upsampling3d
from tex.topi.ops.nn.sparse import sparse_dense as sparse_dense
from tex.topi.ops.nn.transposed import (
    conv1d_transpose_ncw as conv1d_transpose_ncw,
    conv2d_transpose_nchw as conv2d_transpose_nchw,
    conv3d_transpose_ncdhw as conv3d_transpose_ncdhw,
    group_conv1d_transpose_ncw as group_conv1d_transpose_ncw,
    group_conv2d_transpose_nchw as group_conv2d_transpose_nchw,
    group_conv3d_transpose_ncdhw as group_conv3d_transpose_ncdhw,
)
from tex.topi.ops.nn.winograd import (
    conv2d_winograd_nchw as conv2d_winograd_nchw,
    conv2d_winograd_nchw_without_weight_transform as conv2d_winograd_nchw_without_weight_transform,
    conv2d_winograd_weight_transform as conv2d_winograd_weight_transform,
)
from tex.topi.ops.padding import dilate as dilate, mirror_pad as mirror_pad, pad as pad
from tex.topi.ops.windows import (
    get_pad_tuple as get_pad_tuple,
    get_pad_tuple1d as get_pad_tuple1d,
    get_pad_tuple3d as get_pad_tuple3d,
)

fast_softmax = softmax
matmul = nn_matmul
