"""A Hugging Face model and tokenizer that need no download."""


def save_tiny_model(folder):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=384, n_positions=32, n_embd=32, n_layer=2, n_head=4)
    GPT2LMHeadModel(config).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
