apiVersion: v2
name: sfi
description: A long-context inference server with gRPC and an OpenAI-compatible API
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [inference, llm, openai, grpc]
