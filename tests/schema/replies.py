"""Values as a model would write them, and what becomes of them under a schema."""

import json

XML_FORMATS = ["qwen3_coder", "glm45", "glm47"]
CALL_FORMATS = ["hermes", "qwen3_coder", "llama3_json", "glm47", "gemma4"]
# Their arguments have the same grammar as those of a format above.
FURTHER_CALL_FORMATS = ["mistral", "mistral_list", "glm45"]
GEMMA_QUOTE = '<|"|>'


def in_gemmas_notation(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemmas_notation(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemmas_notation, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)


class Constrained:
    """Holds the probe's output to a schema: as the answer, or with `calls` as a tool's arguments in that format."""

    def __init__(self, probe, schema, calls=None, strict=True):
        self._probe = probe
        self._calls = calls
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
        probe.constrain(**({"tools": [tool], "calls": calls} if calls else {"schema": schema}))

    @staticmethod
    def text_of(value, calls=None, **style):
        def dumps(part):
            return json.dumps(part, **{"ensure_ascii": False} | style)

        if calls in XML_FORMATS:
            values = {key: part if isinstance(part, str) else dumps(part) for key, part in value.items()}
            if calls != "qwen3_coder":
                gap = "\n" if calls == "glm45" else ""
                pair = "<arg_key>{}</arg_key>" + gap + "<arg_value>{}</arg_value>" + gap
                body = (pair.format(key, text) for key, text in values.items())
                return f"{gap}<tool_call>f{gap}{''.join(body)}</tool_call>"
            body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
            return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
        if calls == "gemma4":
            return f"<|tool_call>call:f{in_gemmas_notation(value)}<tool_call|>"
        if calls == "mistral":
            return f"[TOOL_CALLS]f[ARGS]{dumps(value)}"
        if calls == "mistral_list":
            return f'[TOOL_CALLS] [{{"name": "f", "arguments": {dumps(value)}, "id": "a1B2c3D4e"}}]'
        if calls == "hermes":
            return f'<tool_call>\n{{"name": "f", "arguments": {dumps(value)}}}\n</tool_call>'
        return f'{{"name": "f", "parameters": {dumps(value)}}}' if calls else dumps(value)

    def write(self, value, **style):
        """Has `masked_at`, or `failure`, or the `json` that the client gets."""
        return self._probe.write(text=self.text_of(value, self._calls, **style))

    def delivers(self, value, **style):
        outcome = self.write(value, **style)
        return "json" in outcome and json.dumps(json.loads(outcome["json"])) == json.dumps(value)

    def masks(self, value):
        return "masked_at" in self.write(value)
