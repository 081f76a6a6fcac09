"""SmolLM2 on a file of 7,000 tokens, three times what a fast step reads."""

import random
import subprocess

import pytest

from tests.support.server import PATIENCE_S, serve

FILE_TOKENS = 7000
COPIED_TOKENS = 50
OPENING_WORDS = 6

# All lie far from both ends of the file, so only a selection or an echo page can reach them.
PASSAGES = [
    "The lighthouse keeper Orla Venn repaired the brass foghorn on a windy Tuesday, using copper wire, three candles "
    "and a borrowed violin string. Afterwards she counted nineteen puffins on the northern cliff, wrote a letter to "
    "her cousin in Lisbon, and baked a plum cake that nobody ever came to eat.",
    "Professor Idris Malk hid the silver telescope beneath a pile of yellow blankets before the inspectors arrived by "
    "tram. His parrot recited forgotten recipes throughout their visit, which distracted them so thoroughly that they "
    "signed every form, praised the wallpaper, and left behind an umbrella full of chestnuts and tickets.",
    "Deep inside the abandoned salt mine stands a chapel carved entirely by one patient shoemaker named Tobias. Its "
    "ceiling shows eleven whales chasing a comet, while the floor records each winter he survived underground, "
    "together with the price of onions, the names of his goats, and a short apology to his mother.",
    "Captain Yara Dunmore sailed eastward carrying forty barrels of pickled lemons, a marble piano and two homesick "
    "astronomers. Halfway across the gulf her compass began pointing at the cook, so the crew navigated by smell "
    "until they reached an island where every house was painted green and all clocks ran backwards.",
]
PEOPLE = ["The miller", "A young clerk", "The mayor", "An old fisherman", "The teacher", "A tired nurse", "The smith"]
DEEDS = ["inspected", "described", "measured", "cleaned", "sketched", "praised", "ignored", "visited", "guarded"]
THINGS = ["stone bridge", "orchard wall", "market hall", "ferry landing", "grain store", "school roof", "town well"]
TIMES = ["at dawn", "before the harvest", "during the fair", "after the flood", "in early spring", "late at night"]
REMARKS = [
    "and reported nothing unusual",
    "although the road was muddy",
    "because the council had asked",
    "while the neighbours watched",
    "and then went home for supper",
]


def village_chronicle(server):
    rng = random.Random(7)

    def sentence():
        person, deed, thing, time, remark = map(rng.choice, (PEOPLE, DEEDS, THINGS, TIMES, REMARKS))
        return f"{person} {deed} the {thing} {time}, {remark}."

    paragraphs = []
    while len(server.tokenize("\n\n".join(paragraphs + PASSAGES))) < FILE_TOKENS:
        paragraphs.append(" ".join(sentence() for _ in range(rng.randint(3, 6))))
    for tenths, passage in enumerate(PASSAGES, start=3):
        paragraphs.insert(len(paragraphs) * tenths // 10, passage)
    return "\n\n".join(paragraphs)


@pytest.fixture(scope="module")
def long_server(bin_dir, smollm2_dir, device, pytestconfig):
    if device == "cpu" and not pytestconfig.getoption("--full"):
        pytest.skip("a long test on the CPU: run scripts/test --full")
    with serve(bin_dir, smollm2_dir, "--device", device, "--gpu-memory-utilization", 0.3) as server:
        yield server


def test_several_chats_about_a_long_file_run_on_fast_steps(long_server, bin_dir, tmp_path):
    file = tmp_path / "chronicle.txt"
    file.write_text(village_chronicle(long_server))

    def chat(question, max_tokens):
        flags = ["--target", long_server.grpc_address, "--temperature", "0", "--max-tokens", str(max_tokens)]
        command = [bin_dir / "sfi", "chat", *flags, "--file", file, question]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    chat("Read this.", 1).communicate(timeout=4 * PATIENCE_S)  # so that the file is prefilled once, not three times
    questions = ["Summarise this chronicle.", "Describe the people of the village.", "Retell this as a long story."]
    for client in [chat(question, 100) for question in questions]:
        answer, figures = client.communicate(timeout=4 * PATIENCE_S)
        assert client.returncode == 0, figures
        assert len(answer.split()) >= 5
        print(answer, figures)

    assert long_server.metric("vllm:prompt_tokens_total") > 4 * FILE_TOKENS
    fast = long_server.metric("sfi_decode_steps_total", kind="fast")
    assert fast > 0.9 * long_server.metric("sfi_decode_steps_total")


def test_fast_copies_a_passage_that_dense_copies(long_server):
    chronicle = village_chronicle(long_server)

    def copy(passage, policy):
        # A model this small needs the answer begun for it.
        opening = " ".join(passage.split()[:OPENING_WORDS])
        expected = long_server.tokenize(passage[len(opening) :])[:COPIED_TOKENS]
        assert len(expected) == COPIED_TOKENS
        messages = [
            {"role": "user", "content": f'{chronicle}\n\nRepeat word for word the paragraph that begins "{opening}".'},
            {"role": "assistant", "content": opening},
        ]
        reply = long_server.generate(
            chat={"messages": messages, "continue_final_message": True},
            sampling={"temperature": 0},
            stop={"max_tokens": COPIED_TOKENS},
            sfi_policy=policy,
            timeout=4 * PATIENCE_S,
        )
        print(f"{policy}: {opening}{reply.text}")
        return reply if reply.ids == expected else None

    passage = next((passage for passage in PASSAGES if copy(passage, "dense")), None)
    assert passage, "dense copies none of the passages"
    reply = copy(passage, "fast")
    assert reply, "fast does not copy what dense does"
    assert reply.usage.fast_steps > 0.9 * (COPIED_TOKENS - 1)
