"""GPU kernels of our own. Each folder has a matcher and a source, and `partition` cuts a graph at the kernels.

    kernel                layers                                                           GPUs        compiler
    convolution/tiled     2D and 3D, any stride, up to 16 taps a side: dense, depthwise    from sm_80  Triton
                          or transposed
    convolution/streamed  dense with stride 1 or transposed, inputs in multiples of 16     Hopper      NVRTC
    convolution/resident  dense 3x3x3 with stride 1, and up to 128 such inputs             Hopper      NVRTC
    convolution/sliding   depthwise with stride 1 or 2, up to 7 taps a side                from sm_80  NVRTC
    convolution/stem      dense with fewer than 8 inputs, as in a first layer              from sm_80  NVRTC
    convolution/cudnn     2D and 3D, any groups, the same padding on both sides            from sm_80  none
    norm                  instance and group norms, with the activation and sum after      from sm_80  NVRTC
    norm                  batch norms, biases, joins of channels and squeeze-and-          from sm_80  NVRTC
                          excitations, after another kernel
    linear                with the bias, activation, gate, scale and sum after; or cuBLAS  from sm_80  Triton
    linear/pipelined      the same                                                         Hopper      NVRTC
    layer_norm            layer and RMS norms of up to 8,192 channels, with the sum before from sm_80  Triton
    doubling              linear and nearest upsampling by two, after another kernel       from sm_80  NVRTC
    doubling/mixing       a linear doubling with the convolution of kernel 3 after it      from sm_80  NVRTC
    pooling               maxima and averages of up to 64 voxels, after another kernel     from sm_80  NVRTC
    conversion            casts and changes of layout at a chain's edges                   from sm_80  NVRTC
    attention/flash       heads of up to 256 in multiples of 8, with a bias, a mask,       from sm_80  Triton
                          a causal order or SAM's relative positions
    attention/attend      fp16 with no bias, heads of 32 or 64, and 1,024 keys or more     from sm_80  Triton
    attention/shifted     the same, with heads of 32                                       Hopper      NVRTC
    attention/short       up to 320 keys with no bias, and heads of 32, 48 or 64           Hopper      NVRTC
    attention/libraries   cuDNN's and torch's flash kernel, with no bias                   from sm_80  none

Ours sum in fp32, and take the batch and the sizes at run time. From Hopper on, each is launched while the one before it
still runs, so it must begin with `await_previous_kernel`. Usual batches over 1,024 and graphs with control flow
get no kernels. A variant that does not compile is left out, and without NVRTC all are. A GPU that Triton's assembler
does not know gets sm_80's PTX, which the driver compiles. Attention stays in TensorRT if heads share their keys, if
values are wider than keys, or if its scores are scaled after a bias or by anything but one number.

Kernels are chosen by timing, on the GPU at hand:

1. Layers that would not repay compiling stay in TensorRT: a convolution below 4e6 operations, all convolutions of a
   graph below 1e9, and attention below 2**23 scores, or 2**27 in its graph, unless it lies between two kernels.
2. A layer's variants are timed in turn, until one comes near the limit that the GPU's arithmetic and memory set, little
   of the graph's time is left to gain, or the likeliest of a more general kernel is far behind. Layers of one class of
   sizes share those times, also across networks.
3. The best is compared with cuDNN, and then with TensorRT on that layer alone, counting the cuts and the passes over
   memory that each needs. A library that could not win is not timed.
4. A norm gets its kernels if the graph is cut there anyway, or if the pass that they save takes longer than a cut.
5. Linear layers and layer norms that hand each other their tokens form a group. If a layer has 1e10 operations or
   moves 2.5e7 elements, or the group is all that lies between kernels and an attention, each product is timed in our
   kernels, cuBLAS and TensorRT. The group leaves TensorRT whole, if that gains more than its cuts cost. Reshapes and
   transposes between two kernels become views where they move nothing.
"""
