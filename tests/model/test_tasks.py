"""Each encoder task against its reference, alone and in a mixed batch."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from benchmarks import workload
from deployments.model.engine.encoders.network import PackedEncoder
from deployments.model.engine.job import Job
from deployments.shared.errors import ConfigError, InferenceFailed, InvalidRequest
from deployments.shared.messages import GenerationRequest, Priority, TaskRequest, join
from deployments.shared.preparing import Preparer
from tests.checkpoints import MINILM, randomize, reference_model, reference_text, tokenizer
from tests.model.support import Driver

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
MLM = "distilbert/distilbert-base-uncased"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
TEXTS = [
    "Hi",
    "Angela Merkel met Wolfgang Schäuble in New York.",
    "",
    *(t.prompt for t in workload.generation(3, 5)),
]


class Model(Driver):
    def __init__(self, checkpoint, **settings):
        super().__init__(checkpoint, **{"max_batch_tokens": 200} | settings)
        self.preparer = Preparer(self.card)

    def submit(self, inputs, task=None, priority=Priority.LIVE, **options):
        job = Job(
            self.preparer.prepare(TaskRequest(self.card, task or self.card.task, inputs, options), priority)
        )
        self.engine.add(job)
        return job

    def __call__(self, inputs, task=None, **options):
        job = self.submit(inputs, task, **options)
        self.finish()
        if job.error:
            raise job.error
        return job.output

    def check(self, inputs, expected, task=None, **options):
        assert_equal(self(inputs, task, **options), expected)
        assert_equal([self([one], task, **options)[0] for one in inputs], expected)


model = cache(Model)


def assert_equal(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_equal([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_equal(ours, theirs)
    elif isinstance(expected, float | np.floating | np.ndarray):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
    else:
        assert actual == expected


def tiny_encoder(folder, config_class, auto_class, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
    config = config_class(vocab_size=30522, **sizes | changes, tokenizer_class="BertTokenizer")
    randomize(auto_class.from_config(config)).save_pretrained(folder)
    tokenizer(MLM).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "checkpoint", [MINILM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
)
def test_embeddings(checkpoint):
    ours, texts = model(checkpoint), [*TEXTS, "far " * 100 + "apart " * 120]
    assert (ours.card.task, type(ours.engine.encoder)) == ("embedding", PackedEncoder)
    expected = SentenceTransformer(checkpoint).encode(texts)
    ours.check(texts, list(expected))
    assert ((np.stack(ours(texts)) * expected).sum(1) > 0.99999).all()


@pytest.mark.parametrize("pooling", [("cls", "max"), "weightedmean", "lasttoken"])
def test_pooling_dense_and_prompts_as_newly_saved(tmp_path, pooling):
    body = modules.Transformer(
        tiny_encoder(tmp_path / "body", tf.BertConfig, tf.AutoModel), max_seq_length=150
    )
    pool = modules.Pooling(32, pooling, include_prompt=False)
    prompts = {"query": "query: ", "document": "a passage: "}
    saved = SentenceTransformer(
        modules=[body, pool, modules.Dense(pool.pooling_output_dimension, 12)],
        prompts=prompts,
        default_prompt_name="query",
    )
    saved.save(str(tmp_path / "model"), create_model_card=False)
    ours = Model(str(tmp_path / "model"))
    assert ours.card.context_length == 150
    ours.check(TEXTS, list(saved.encode(TEXTS)))
    expected = saved.encode(TEXTS, prompt_name="document", truncate_dim=5, normalize_embeddings=True)
    ours.check(TEXTS, list(expected), prompt_name="document", dimensions=5, normalize=True)
    with pytest.raises(InvalidRequest, match="it has document, query"):
        ours(TEXTS, prompt_name="nope")


def test_a_module_that_we_cannot_run_is_refused(tmp_path):
    body = modules.Transformer(tiny_encoder(tmp_path / "body", tf.BertConfig, tf.AutoModel))
    saved = SentenceTransformer(modules=[body, modules.CNN(32, 4), modules.Pooling(12)])
    saved.save(str(tmp_path / "model"), create_model_card=False)
    with pytest.raises(ConfigError, match="module CNN"):
        Model(str(tmp_path / "model"))


def test_rerank_and_similarity():
    query, documents = "Who met in New York?", [text for text in TEXTS if text]
    expected = [
        {"index": r["corpus_id"], "score": r["score"]} for r in CrossEncoder(MARCO).rank(query, documents)
    ]
    model(MARCO).check([{"query": query, "documents": documents}], [expected[:4]], top_n=4)
    vectors = SentenceTransformer(MINILM).encode([query, *documents])
    given = {"source_sentence": query, "sentences": documents}
    model(MINILM).check([given], [list(vectors[1:] @ vectors[0])], "sentence-similarity")


@pytest.mark.parametrize(
    ("checkpoint", "task", "inputs", "variants"),
    [
        (SST, "text-classification", TEXTS, [{}, {"top_k": None}, {"function_to_apply": "none", "top_k": 1}]),
        (
            NER,
            "token-classification",
            TEXTS[:5],
            [{}, *({"aggregation_strategy": s} for s in ("simple", "max"))],
        ),
        (NER, "token-classification", [TEXTS[1] * 50], [{"aggregation_strategy": "first", "stride": 16}]),
        (
            MLM,
            "fill-mask",
            ["Paris is the [MASK] of France.", "[MASK] is [MASK]."],
            [{}, {"targets": ["heart"]}],
        ),
    ],
)
def test_pipelines(checkpoint, task, inputs, variants):
    ours, pipeline = model(checkpoint), tf.pipeline(task, checkpoint, device="cpu")
    assert (ours.card.task, type(ours.engine.encoder)) == (task, PackedEncoder)
    for options in variants:
        ours.check(inputs, pipeline(inputs, **options), **options)


def test_feature_extraction():
    expected = tf.pipeline("feature-extraction", MLM, device="cpu")(TEXTS[:4])
    model(MLM, task="feature-extraction").check(TEXTS[:4], list(map(np.array, expected)))
    with pytest.raises(InvalidRequest, match="20400 vectors"):
        model(MLM, task="feature-extraction")(["a " * 100] * 200)


@pytest.mark.parametrize("config_class", [tf.BertConfig, tf.RobertaConfig, tf.ElectraConfig])
def test_zero_shot_on_each_kind_of_encoder(tmp_path, config_class):
    labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
    changes = {
        "id2label": labels,
        "label2id": {name: index for index, name in labels.items()},
        "type_vocab_size": 2,
    }
    ours = Model(tiny_encoder(tmp_path, config_class, tf.AutoModelForSequenceClassification, **changes))
    assert isinstance(ours.engine.encoder, PackedEncoder) == (config_class is not tf.ElectraConfig)
    pipeline = tf.pipeline("zero-shot-classification", str(tmp_path), device="cpu")
    for options in ({}, {"multi_label": True, "hypothesis_template": "It is about {}."}):
        options = options | {"candidate_labels": "sport, politics, rain"}
        ours.check(TEXTS[3:6], pipeline(TEXTS[3:6], **options), **options)


def test_question_answering():
    question, context = "Where does Ada live?", "My name is Ada, and I live in Lower Wolfenbüttel by the sea."
    inputs = tokenizer(SQUAD)(question, context, return_tensors="pt")
    output = tf.AutoModelForQuestionAnswering.from_pretrained(SQUAD)(**inputs)
    allowed = [0, *(i for i, part in enumerate(inputs.sequence_ids()) if part == 1)]
    ends = (logits[0, allowed].softmax(0).max().item() for logits in (output.start_logits, output.end_logits))
    expected = {"score": np.prod(list(ends)), "start": 30, "end": 48, "answer": "Lower Wolfenbüttel"}
    model(SQUAD).check([{"question": question, "context": context}], [expected])
    long = "The river is wide here. " * 150 + context
    ((best, second),) = model(SQUAD)([{"question": question, "context": long}], top_k=2)
    assert long[best["start"] : best["end"]] == best["answer"] == "Lower Wolfenbüttel"
    assert best["score"] > second["score"]


def summarize(checkpoint, text, **settings):
    ours = Model(checkpoint, **settings)
    job = Job(ours.preparer.prepare(GenerationRequest(ours.card, [text], {}), Priority.LIVE))
    with torch.inference_mode():
        ours.engine.add(job)
    ours.finish()
    assert job.work.options.num_beams == 4
    return join(job.output)[0].text


@pytest.mark.long
def test_bart_large_cnn():
    checkpoint, text = "facebook/bart-large-cnn", " ".join(workload.SENTENCES[:12])
    prefix = reference_model(checkpoint).config.prefix
    assert summarize(checkpoint, text) == reference_text(checkpoint, prefix + text)


@pytest.mark.parametrize("task", ["summarization", "translation_en_to_de"])
def test_a_task_brings_the_checkpoints_prefix_and_beams(task):
    checkpoint, text = "google-t5/t5-small", " ".join(workload.SENTENCES[:3])
    settings = dict(reference_model(checkpoint).config.task_specific_params[task])
    assert summarize(checkpoint, text, task=task) == reference_text(
        checkpoint, settings.pop("prefix") + text, **settings
    )


def test_a_long_text_is_refused_unless_the_caller_asks_for_a_cut():
    ours, long = model(MINILM), "word " * 1000
    with pytest.raises(InvalidRequest, match=r"Input 2 of 2 has 1002 tokens, .* limit of 256"):
        ours(["short", long])
    ours.check([long], list(SentenceTransformer(MINILM).encode([long])), truncation=True)


@pytest.mark.parametrize(
    ("checkpoint", "inputs", "options", "message"),
    [
        (MINILM, [5], {}, "Bad input"),
        (MINILM, [[30522]], {}, "outside the vocabulary"),
        (MINILM, ["a"], {"dimensions": 385}, "the model has 384"),
        (MINILM, ["a"], {"colour": 1}, "colour: unknown key"),
        (MINILM, ["a"], {"task": "fill-mask"}, "it does embedding, rerank"),
        (MINILM, [], {}, "no input"),
        (MLM, ["no mask"], {}, "from 1 to 64 of"),
        (SST, [{"query": "a", "documents": ["b"]}], {"task": "rerank"}, "has 2 labels"),
    ],
)
def test_bad_input(checkpoint, inputs, options, message):
    with pytest.raises(InvalidRequest, match=message):
        model(checkpoint)(inputs, **options)


def test_priorities_cancellation_and_a_nan_that_stays_in_its_request(tmp_path):
    ours = Model(tiny_encoder(tmp_path, tf.BertConfig, tf.AutoModelForTokenClassification))
    with torch.inference_mode():
        ours.engine.encoder.model.bert.embeddings.word_embeddings.weight[tokenizer(MLM).vocab["poison"]] = (
            torch.nan
        )
    bulk = ours.submit(TEXTS * 20, priority=Priority.BULK)
    bad, good = ours.submit(["poison"]), ours.submit(["Hi"])
    ours.step()
    assert (type(bad.error), good.error, len(good.output), bulk.scheduled) == (InferenceFailed, None, 1, None)
    ours.engine.cancel(bulk)
    assert not ours.engine.has_work
