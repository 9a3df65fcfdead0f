"""Everyday work with pretrained Hugging Face models, which must be downloaded or cached."""

import torch
import torch.nn.functional as F
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

SENTENCES = [
    "The library closes early on Sundays.",
    "Where is the station?",
    "My neighbour grows tomatoes on her balcony and gives most of them away.",
    "It rained all night, so the match was postponed.",
    "Please send me the report before the meeting on Thursday morning.",
    "Good morning.",
    "After three weeks at sea, the crew finally saw the lights of a small harbour "
    "town on the horizon.",
    "The children built a bridge out of paper, and it held the weight of two books.",
]

PROMPTS = [
    "The old lighthouse keeper",
    "In a study published last week, researchers found that",
    "To bake good bread, you need",
    "She opened the door and",
    "The city council voted on Tuesday to approve a new plan for the",
    "My favourite thing about winter is how the",
    "Once upon",
    "When the train finally arrived at the station, nobody was",
]

REVIEWS = [
    ("A warm, funny film that I would happily watch again.", 1),
    ("The battery died after two days.", 0),
    ("Excellent service.", 1),
    ("The room was cold, and nobody at the front desk seemed to care.", 0),
    ("It does exactly what it promises, and it arrived a day early.", 1),
    ("Far too long and far too loud.", 0),
    ("The best noodles I have eaten in this city.", 1),
    ("I gave up after the third chapter.", 0),
    ("Sturdy, light and easy to clean.", 1),
    ("They sent the wrong size twice, then charged me for sending it back.", 0),
    ("Our guide was patient and knew every bird by its song.", 1),
]


def tokenize_each(name, texts, device):
    tokenizer = AutoTokenizer.from_pretrained(name)
    return [tokenizer(text, return_tensors="pt").to(device) for text in texts]


def mean_pool(hidden, attention_mask):
    mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
    return (hidden * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1e-9)


def load_minilm_embed(wrap, device):
    """MiniLM embeds one sentence at a time, with mean pooling."""
    model = AutoModel.from_pretrained(MINILM).to(device).eval()
    pool = tokenize_each(MINILM, SENTENCES, device)

    @wrap
    def embed(batch):
        hidden = model(**batch).last_hidden_state
        return F.normalize(mean_pool(hidden, batch["attention_mask"]), dim=-1)

    @torch.no_grad()
    def step(i):
        return embed(pool[i % len(pool)])

    return step


def greedy_step(model, pool, **options):
    @torch.no_grad()
    def step(i):
        out = model.generate(
            **pool[i % len(pool)],
            max_new_tokens=16,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return out.sequences, torch.cat(out.logits).amax(dim=-1)

    return step


def load_distilgpt2_generate(wrap, device):
    """DistilGPT-2 continues a prompt by 16 greedy tokens, with its default cache."""
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    model.forward = wrap(model.forward)
    pool = tokenize_each(name, PROMPTS, device)
    return greedy_step(model, pool, pad_token_id=model.config.eos_token_id)


def load_t5_small_translate(wrap, device):
    """T5-small translates a sentence into at most 16 German tokens."""
    name = "google-t5/t5-small"
    model = AutoModelForSeq2SeqLM.from_pretrained(name).to(device).eval()
    model.forward = wrap(model.forward)
    requests = [f"translate English to German: {text}" for text in SENTENCES]
    return greedy_step(model, tokenize_each(name, requests, device))


def load_minilm_finetune(wrap, device):
    """MiniLM takes one AdamW step on a padded batch of four labelled reviews."""
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model = AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    model.to(device).train()
    model.bert.embeddings.requires_grad_(False)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=2e-5)
    pool = []
    for _ in range(8):
        texts, labels = zip(*(REVIEWS[j] for j in torch.randperm(len(REVIEWS))[:4]), strict=True)
        batch = tokenizer(list(texts), padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        pool.append(batch.to(device))
    model = wrap(model)

    def step(i):
        out = model(**pool[i % len(pool)])
        optimizer.zero_grad()
        out.loss.backward()
        optimizer.step()
        return out.loss.detach(), out.logits.detach()

    return step
