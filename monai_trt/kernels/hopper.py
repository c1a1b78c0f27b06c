"""What the kernels for Hopper's tensor cores share. hopper.cu is their part of the source."""

SHARED_BYTES = 226 * 1024


def wgmma(
    name: str, width: int, half: str = "HALF", in_registers: bool = False, by_rows: bool = False
) -> dict[str, str]:
    """Returns the macro NAME(sums, a, b, adds), for one product of 64 rows, 16 terms and `width` columns.

    `b` is a `matrix`, and so is `a` unless it is four registers. With `by_rows`, b's columns lie side by side.
    """
    count = width // 2
    inputs = [
        *([f'"r"((a)[{index}])' for index in range(4)] if in_registers else ['"l"(a)']),
        '"l"(b)',
        '"r"(int(adds))',
    ]
    *sums_and_a, b, adds = (f"%{index}" for index in range(count + len(inputs)))
    sums, a = ", ".join(sums_and_a[:count]), ", ".join(sums_and_a[count:])
    operands = f"{{{a}}}, {b}, p, 1, 1" if in_registers else f"{a}, {b}, p, 1, 1, 0"
    operation = f'wgmma.mma_async.sync.aligned.m64n{width}k16.f32." {half} "." {half} "'
    text = f'"{{.reg .pred p; setp.ne.b32 p, {adds}, 0; {operation} {{{sums}}}, {operands}, {int(by_rows)};}}"'
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return {f"{name}(sums, a, b, adds)": f"asm volatile({text} : {outputs} : {', '.join(inputs)})"}
