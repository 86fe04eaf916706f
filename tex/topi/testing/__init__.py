"""References in NumPy to check kernels against, under TVM's names. They share no arithmetic with the operators."""

from tex.topi.testing.convolutions import (
    batch_matmul as batch_matmul,
    conv1d_ncw_python as conv1d_ncw_python,
    conv1d_transpose_ncw_python as conv1d_transpose_ncw_python,
    conv2d_hwcn_python as conv2d_hwcn_python,
    conv2d_nchw_python as conv2d_nchw_python,
    conv2d_nhwc_python as conv2d_nhwc_python,
    conv2d_transpose_nchw_python as conv2d_transpose_nchw_python,
    conv2d_transpose_nhwc_python as conv2d_transpose_nhwc_python,
    conv3d_ncdhw_python as conv3d_ncdhw_python,
    conv3d_ndhwc_python as conv3d_ndhwc_python,
    conv3d_transpose_ncdhw_python as conv3d_transpose_ncdhw_python,
    deformable_conv2d_nchw_python as deformable_conv2d_nchw_python,
    deformable_conv2d_nhwc_python as deformable_conv2d_nhwc_python,
    dense as dense,
    depthwise_conv2d_python_nchw as depthwise_conv2d_python_nchw,
    depthwise_conv2d_python_nhwc as depthwise_conv2d_python_nhwc,
    dilate_python as dilate_python,
    group_conv1d_ncw_python as group_conv1d_ncw_python,
    group_conv1d_transpose_ncw_python as group_conv1d_transpose_ncw_python,
)
from tex.topi.testing.images import (
    adaptive_pool as adaptive_pool,
    bilinear_resize_python as bilinear_resize_python,
    poolnd_python as poolnd_python,
    resize1d_python as resize1d_python,
    resize2d_python as resize2d_python,
    resize3d_python as resize3d_python,
    roi_align_nchw_python as roi_align_nchw_python,
    roi_align_nhwc_python as roi_align_nhwc_python,
    roi_pool_nchw_python as roi_pool_nchw_python,
    upsampling_python as upsampling_python,
)
from tex.topi.testing.layers import (
    attention_python as attention_python,
    batch_norm as batch_norm,
    group_norm_python as group_norm_python,
    instance_norm_python as instance_norm_python,
    layer_norm_python as layer_norm_python,
    log_softmax_python as log_softmax_python,
    lrn_python as lrn_python,
    rms_norm_python as rms_norm_python,
    softmax_python as softmax_python,
)
from tex.topi.testing.schedules import (
    compare_numpy_tvm as compare_numpy_tvm,
    dispatch as dispatch,
    get_broadcast_schedule as get_broadcast_schedule,
    get_conv2d_nchw_implement as get_conv2d_nchw_implement,
    get_elemwise_schedule as get_elemwise_schedule,
    get_injective_schedule as get_injective_schedule,
    get_reduce_schedule as get_reduce_schedule,
)
from tex.topi.testing.transforms import (
    depth_to_space_python as depth_to_space_python,
    gather_nd_python as gather_nd_python,
    gather_python as gather_python,
    one_hot as one_hot,
    sequence_mask as sequence_mask,
    space_to_depth_python as space_to_depth_python,
    strided_slice_python as strided_slice_python,
)
