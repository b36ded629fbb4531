"""Text encoders beside their own libraries. The real weights are tried when NETAPIX_MODELS is set."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests.support import tasks
from tests.support.networks import config, errors_in
from tests.support.published import WORD_PIECES, questions, small_bert

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Each with the prefix that its model card asks for.
REAL = {
    MINILM: "",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "",
    "intfloat/e5-small-v2": "query: ",
    "google-bert/bert-base-uncased": "",
    "distilbert/distilbert-base-uncased": "",
    "FacebookAI/roberta-base": "",
}
TEXTS = ["Hi", *questions(4)["text"], "Größe: 北京 ☃, naïve\tcafé?", "Where is my card? " * 150]
pytestmark = pytest.mark.filterwarnings("ignore::netapix.DataWarning")


def require_models():
    if not os.environ.get("NETAPIX_MODELS"):
        pytest.skip("NETAPIX_MODELS is not set, so nothing is downloaded")


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * min(1, abs(theirs).max()))


def sentence_embeddings(name, prefix=""):
    library = pytest.importorskip("sentence_transformers")
    with warnings.catch_warnings(action="ignore"):
        return library.SentenceTransformer(name, device="cpu").encode([prefix + text for text in TEXTS])


@pytest.mark.parametrize("name", REAL)
def test_a_published_encoder_gives_its_librarys_embeddings(netapix, name):
    require_models()
    netapix("import", name, "encoder.npw")
    embeddings = nx.load("encoder.npw").predict(TEXTS)
    Path("encoder.npw").unlink()  # up to 500 MB
    assert_close(embeddings, sentence_embeddings(name, REAL[name]))


@pytest.mark.parametrize("modes", [["mean_tokens"], ["cls_token"], ["mean_tokens", "max_tokens", "cls_token"]])
def test_each_pooling(netapix, modes):
    small_bert()
    flags = {f"pooling_mode_{mode}": mode in modes for mode in ("mean_tokens", "max_tokens", "cls_token")}
    Path("bert/1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 16} | flags))
    netapix("import", "bert", "encoder.npw")
    assert_close(nx.load("encoder.npw").predict(TEXTS), sentence_embeddings("bert"))


def small_classifier(family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    if family == "DistilBert":
        sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
    settings = getattr(transformers, f"{family}Config")(
        vocab_size=len(WORD_PIECES), max_position_embeddings=40, num_labels=3, pad_token_id=0, **sizes
    )
    model = getattr(transformers, f"{family}ForSequenceClassification")(settings)
    for parameter in model.parameters():
        parameter.data += 0.6 * torch.rand_like(parameter) - 0.3
    model.save_pretrained(family)
    transformers.BertTokenizer.from_pretrained(small_bert(), model_max_length=32).save_pretrained(family)
    return family


@pytest.mark.parametrize(
    "name", ["Bert", "DistilBert", "Roberta", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
)
def test_a_classifier_gives_its_librarys_logits(netapix, name):
    require_models() if "/" in name else small_classifier(name)
    netapix("import", name, "classifier.npw")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, truncation=True, return_tensors="pt")
    ours = nx.load("classifier.npw")
    assert ours.classes == list(theirs.config.id2label.values())
    assert_close(ours.predict(TEXTS), theirs(batch.input_ids, batch.attention_mask).logits.detach().numpy())


@pytest.mark.parametrize(("name", "unfreeze"), [("bert", 0), ("bert", 1), (MINILM, 0), (MINILM, 2)])
def test_ten_steps_of_fine_tuning(netapix, name, unfreeze):
    require_models() if "/" in name else small_bert()
    data = questions(80)
    keys = "[config] target=topic iterations=10 batch=8 shuffle=0 validation=0 learning=sgd momentum=0.9 eta=0.02"
    layers = f"[pretrained] model={name} unfreeze={unfreeze} end=mean [connected] name=head activation=softmax"
    netapix("train", config(f"{keys} {layers}"), tasks.table("data.csv", data))
    start = nx.load("weights/0.npw")

    encoder = transformers.AutoModel.from_pretrained(name).eval()  # without dropout, as ours is
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    weight, bias = (
        torch.tensor(start.slots[f"head.{role}"].parameter.numpy(), requires_grad=True) for role in ("weight", "bias")
    )
    trained = encoder.encoder.layer[-unfreeze:] if unfreeze else encoder
    optimizer = torch.optim.SGD([*trained.parameters(), weight, bias], lr=0.02, momentum=0.9)

    def logits(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        return (encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1) @ weight + bias

    losses = []
    classes = torch.tensor([start.classes.index(topic) for topic in data["topic"]])
    for first in range(0, 80, 8):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits(data["text"][first : first + 8]), classes[first : first + 8])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(errors_in("weights/train.log"), losses, atol=1e-3)
    expected = logits(TEXTS[:5]).softmax(1).detach().numpy()
    assert_close(nx.load("weights/last.npw").predict(TEXTS[:5]), expected)
    assert abs(start.predict(TEXTS[:5]) - expected).max() > 0.05
