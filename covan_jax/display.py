"""How a result shows itself outside the `covan` command: when printed, and in a notebook."""

import html
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.style import Style

_WIDTH = 120
# Each is mixed with the notebook's own text colour, so it is darker on white and lighter on black.
_HUES = {
    "red": "#f0443c",
    "green": "#1f9d4d",
    "yellow": "#b8860b",
    "blue": "#3d8bfd",
    "magenta": "#c45be0",
    "cyan": "#0b9bb0",
}
# The classes keep MathJax off a user's dollar signs.
_BLOCK = (
    '<pre class="tex2jax_ignore mathjax_ignore" '
    'style="white-space:pre;overflow-x:auto;line-height:1.35">{}</pre>'
)


class Displayed:
    """A mixin for whatever has `__rich__`."""

    def __rich__(self) -> "RenderableType":
        raise NotImplementedError

    def __str__(self) -> str:
        from covan_jax.terminal import plain_text

        return plain_text(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """For a terminal's IPython, which would otherwise show the short `repr`."""
        return {"text/plain": str(self)}

    def _repr_html_(self) -> str:
        from rich.console import Console

        console = Console(file=io.StringIO(), width=_WIDTH, markup=False, force_jupyter=False)
        spans = (_span(piece.text, piece.style) for piece in console.render(self))
        return _BLOCK.format("".join(spans))


def _span(content: str, style: "Style | None") -> str:
    if not style or content.isspace():
        return html.escape(content)
    rules = []
    if style.bold:
        rules.append("font-weight:bold")
    if style.dim:
        rules.append("opacity:0.7")
    if style.color and (hue := _HUES.get(style.color.name)):
        rules.append(f"color:color-mix(in srgb,{hue} 70%,currentColor)")
    return f'<span style="{";".join(rules)}">{html.escape(content)}</span>'
