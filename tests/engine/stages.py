"""Two tiny stages, written inline, and what covan says of them."""

import re

import covan_jax as covan

_REDUCERS = "".join(
    f"{name} {{\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] {opcode}(a, b)\n}}\n"
    for name, opcode in [("sum", "add"), ("max", "maximum")]
)


def module(parameters, body):
    """`parameters` is like "x[4,4] y[4]". Lines end in ";", and a bare `[4]` means `f32[4]`.

    Computations other than the entry come before a "|".
    """
    others, _, body = body.rpartition("|")
    declared = [
        f"{name} = {dtype or 'f32'}[{dims}] parameter({number})"
        for number, (name, dtype, dims) in enumerate(
            re.findall(r"(\w+):?(\w*)\[(.*?)\]", parameters)
        )
    ]
    text = "\n".join([others, "ENTRY main {", *declared, body, "}"]).replace(";", "\n")
    return "HloModule m\n" + _REDUCERS + re.sub(r"(= |\(|, )\[(?=[\d,]*\])", r"\1f32[", text)


def analysed(folder, parameters, *bodies):
    """Each body after the first is what a pass named `pass1`, `pass2`... leaves."""
    texts = [module(parameters, body) for body in bodies]
    (folder / "module_0001.jit_m.before_optimizations.txt").write_text(texts[0])
    for number, text in enumerate(texts[1:], 1):
        (
            folder / f"module_0001.jit_m.{number:04}.all.after_pass{number}.before_next.txt"
        ).write_text(text)
    (folder / "module_0001.jit_m.cpu_after_optimizations.txt").write_text(texts[-1])
    return covan.analyze(folder)


def rows(record):
    return {row["id"]: row for row in record.to_dict()["instructions"]}


def fates(record):
    return {origin.id: (origin.fate, origin.decided_by) for origin in record.tables.origins}
