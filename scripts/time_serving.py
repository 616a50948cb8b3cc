"""Times a running `transformers serve` through the openai client, on a short and on a long prompt."""

import argparse
import time
from pydoc_data.topics import topics

from openai import OpenAI


def time_request(client: OpenAI, model: str, prompt: str, n_new: int) -> str:
    start, arrivals = time.perf_counter(), []
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=n_new,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        usage = chunk.usage  # the last chunk has it
        if chunk.choices and chunk.choices[0].delta.content:
            arrivals.append(time.perf_counter() - start)
    assert usage is not None
    step = 1000 * (arrivals[-1] - arrivals[0]) / max(usage.completion_tokens - 1, 1)
    return (
        f"{usage.prompt_tokens:,} tokens: the first new one after {arrivals[0]:.2f} s, "
        f"then {step:.1f} ms for each of {usage.completion_tokens - 1}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as it was given to the server")
    parser.add_argument("--url", default="http://localhost:8000/v1")
    parser.add_argument("--characters", type=int, nargs="+", default=[400, 70_000], help="of Python's manual")
    parser.add_argument("--new-tokens", type=int, default=64)
    options = parser.parse_args()
    client, manual = OpenAI(base_url=options.url, api_key="unused", timeout=3600), "\n".join(topics.values())

    def prompt(length: int) -> str:
        return f"{manual[:length]}\n\nExplain the text above in detail."

    time_request(client, options.model, prompt(12_000), 4)  # compiles the kernels
    for length in options.characters:
        print(time_request(client, options.model, prompt(length), options.new_tokens))


if __name__ == "__main__":
    main()
