"""A tool-using agent loop on the openai package. Usage: agent_openai.py [BASE_URL]"""

import json
import os
import sys

import openai
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam

STOCK = {"apples": 42, "pears": 7}
TOOL: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "count_stock",
        "description": "Says how many of a fruit are in stock.",
        "parameters": {"type": "object", "properties": {"fruit": {"enum": list(STOCK)}}, "required": ["fruit"]},
        "strict": True,
    },
}
MAX_TURNS = 3


def count_stock(fruit: str) -> str:
    return f"{STOCK[fruit]} {fruit} are in stock."


def main(base_url: str = "http://localhost:8000/v1") -> None:
    client = openai.OpenAI(base_url=base_url, api_key=os.environ.get("SFI_API_KEY") or "unused")
    model = client.models.list().data[0].id
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": "How many apples are in stock?"}]
    for turn in range(MAX_TURNS):
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[TOOL],
            tool_choice="required" if turn == 0 else "auto",  # a small model would rather guess
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=1024,
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            print(f"answer: {message.content}")
            return
        messages.append(json.loads(message.to_json()))
        for call in message.tool_calls:
            assert call.type == "function"
            result = count_stock(**json.loads(call.function.arguments))
            print(f"call: {call.function.name} {call.function.arguments} -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    sys.exit(f"no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    main(*sys.argv[1:])
