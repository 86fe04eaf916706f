extern "C" __global__ void __launch_bounds__(77) on_gpu_kernel(const float *A, float *B) {
  const int tx = threadIdx.x;
  B[tx] = A[tx] * 2.0f + 1.0f;
}

// tex-manifest 1 86fb9c3822ea80e265e907820e743bd88bffc75989e486504cbff7b376358e93 {"kind":"cuda","source":null,"kernels":[{"name":"on_gpu_kernel","params":["pointer","pointer"],"has_barrier":false,"has_dynamic_shared":false,"static_shared_bytes":0,"stage":"B","shared_buffers":[]}],"arch":"","id":"53183fdcd5508761"}
