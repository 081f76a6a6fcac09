"""A tool-using agent loop on native gRPC. It needs grpcio and grpcio-tools. Usage: agent_grpc.py [HOST:PORT]"""

import json
import os
import sys
from pathlib import Path

import grpc

# Generates the stubs in memory. A real client would run protoc once.
sys.path.append(str(Path(__file__).resolve().parents[1] / "proto"))
pb, services = grpc.protos_and_services("sfi/v1/inference.proto")

STOCK = {"apples": 42, "pears": 7}
TOOL = pb.Tool(
    name="count_stock",
    description="Says how many of a fruit are in stock.",
    parameters_json=json.dumps(
        {"type": "object", "properties": {"fruit": {"enum": list(STOCK)}}, "required": ["fruit"]}
    ),
    strict=True,
)
MAX_TURNS = 3


def count_stock(fruit: str) -> str:
    return f"{STOCK[fruit]} {fruit} are in stock."


def main(target: str = "localhost:50051") -> None:
    stub = services.InferenceServiceStub(grpc.insecure_channel(target))
    key = [("authorization", f"Bearer {os.environ.get('SFI_API_KEY') or 'unused'}")]
    chat = pb.Chat(tools=[TOOL], parallel_tool_calls=False)
    chat.messages.add(role="user", content="How many apples are in stock?")
    for turn in range(MAX_TURNS):
        chat.tool_choice = pb.TOOL_CHOICE_REQUIRED if turn == 0 else pb.TOOL_CHOICE_AUTO  # a small model would guess
        request = pb.GenerateRequest(chat=chat, sampling={"temperature": 0}, stop={"max_tokens": 1024})
        message = chat.messages.add(role="assistant")
        for response in stub.Generate(request, metadata=key):
            message.reasoning += response.reasoning
            message.content += response.text
            message.tool_calls.extend(response.tool_calls)
        if not message.tool_calls:
            print(f"answer: {message.content}")
            return
        for call in message.tool_calls:
            result = count_stock(**json.loads(call.arguments_json))
            print(f"call: {call.name} {call.arguments_json} -> {result}")
            chat.messages.add(role="tool", tool_call_id=call.id, content=result)
    sys.exit(f"no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    main(*sys.argv[1:])
