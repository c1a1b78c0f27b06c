"""A convolution in one kernel with the norm, concatenation, activations and sum around it. All sum in fp32."""
