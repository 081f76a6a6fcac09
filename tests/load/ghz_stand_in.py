"""Takes ghz's place: reads a config, makes its calls one after another, and prints a report in ghz's format.

It knows only the keys and the template actions that our configs use, and fails on any other.
"""

import argparse
import collections
import json
import re
import time
import uuid
from pathlib import Path

import grpc
from google.protobuf import json_format, message_factory

from tests.support.server import PATIENCE_S, _reflect

# From the Config of ghz's runner/config.go. ghz itself ignores a key that it does not know.
KEYS = {"call": str, "host": str, "insecure": bool, "cacert": str, "metadata": dict, "data-file": str, "format": str}
KEYS |= {"total": int, "concurrency": int, "connections": int, "async": bool, "rps": int}
KEYS |= {"max-duration": str, "duration-stop": str, "timeout": str}


def render(template):
    """Go's text/template, as far as ghz's .UUID, variables, raw strings and `print` go."""
    values = {".UUID": str(uuid.uuid4())}

    def act(match):
        variable, expression = match[1], match[2]
        if raw := re.fullmatch("`([^`]*)`", expression):
            text = raw[1]
        elif expression.startswith("print "):
            text = "".join(values[name] for name in expression.split()[1:])
        else:
            text = values[expression]
        if variable:
            values[variable] = text
        return "" if variable else text

    return re.sub(r"\{\{(?:(\$\w+) := )?(.*?)\}\}", act, template)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path, required=True)
    for name in ("total", "concurrency", "connections"):
        parser.add_argument(f"--{name}", type=int)
    flags = vars(parser.parse_args())
    config = json.loads(flags.pop("config").read_text())
    assert all(type(value) is KEYS[key] for key, value in config.items())
    assert config["format"] == "json"
    assert config["connections"] <= config["concurrency"] <= config["total"]
    total = flags["total"] or config["total"]

    direct = [("grpc.enable_http_proxy", 0)]
    if config["insecure"]:
        channel = grpc.insecure_channel(config["host"], direct)
    else:
        credentials = grpc.ssl_channel_credentials(Path(config["cacert"]).read_bytes())
        channel = grpc.secure_channel(config["host"], credentials, direct)
    service = _reflect(channel)
    method = service.methods_by_name[config["call"].removeprefix(service.full_name + ".")]
    call = channel.unary_stream(f"/{service.full_name}/{method.name}")
    metadata = tuple(config.get("metadata", {}).items())

    statuses, errors, latencies = collections.Counter(), collections.Counter(), []
    start = time.monotonic_ns()
    for number in range(total):
        data = json.loads(render(Path(config["data-file"]).read_text()))
        fields = data[number % len(data)] if isinstance(data, list) else data
        request = json_format.ParseDict(fields, message_factory.GetMessageClass(method.input_type)())
        sent = time.monotonic_ns()
        try:
            list(call(request.SerializeToString(), metadata=metadata, timeout=PATIENCE_S))
            statuses["OK"] += 1
            latencies.append(time.monotonic_ns() - sent)
        except grpc.RpcError as error:
            statuses[error.code().name.title().replace("_", "")] += 1
            errors[error.details()] += 1
    ranked = [{"percentage": p, "latency": sorted(latencies)[len(latencies) * p // 100]} for p in (50, 99) if latencies]
    report = {"count": total, "total": time.monotonic_ns() - start, "latencyDistribution": ranked or None}
    print(json.dumps(report | {"statusCodeDistribution": statuses, "errorDistribution": errors}))


if __name__ == "__main__":
    main()
