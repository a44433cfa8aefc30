"""A checkpoint in the layout of speechbrain/lang-id-voxlingua107-ecapa, with seeded weights, made
from SpeechBrain's own modules. Run through references.py."""

import itertools
import string

import soundfile
import torch
from speechbrain.dataio.encoder import CategoricalEncoder

import voxrt
from benchmarks.models.ecapa import speechbrain_modules

HYPERPARAMETERS = """\
pretrained_path: speechbrain/lang-id-voxlingua107-ecapa
n_mels: 60
out_n_neurons: 107
compute_features: !new:speechbrain.lobes.features.Fbank
    n_mels: 60
    left_frames: 0
    right_frames: 0
    deltas: False
mean_var_norm: !new:speechbrain.processing.features.InputNormalization
    norm_type: sentence
    std_norm: False
embedding_model: !new:speechbrain.lobes.models.ECAPA_TDNN.ECAPA_TDNN
    input_size: !ref <n_mels>
    channels: [{0}, {0}, {0}, {0}, {1}]
    kernel_sizes: [5, 3, 3, 3, 1]
    dilations: [1, 2, 3, 4, 1]
    attention_channels: 128
    lin_neurons: 256
classifier: !new:speechbrain.lobes.models.Xvector.Classifier
    input_shape: [null, null, 256]
    activation: !name:torch.nn.LeakyReLU
    lin_blocks: 1
    lin_neurons: 512
    out_neurons: !ref <out_n_neurons>
label_encoder: !new:speechbrain.dataio.encoder.CategoricalEncoder
"""


def save(folder, channels=1024):
    torch.manual_seed(0)
    run, embedder, classifier = speechbrain_modules(channels)
    norms = [
        m for part in (embedder, classifier) for m in part.modules() if hasattr(m, "running_var")
    ]
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.data += 0.2 * torch.randn_like(norm.weight)
        norm.bias.data += 0.2 * torch.randn_like(norm.bias)
        norm.train()
    # The statistics of real activations, as training would leave.
    speech = torch.from_numpy(soundfile.read(voxrt.SAMPLE, dtype="float32")[0])
    run(speech[:64000].view(8, -1))
    for norm in norms:
        norm.running_var += 0.1 * norm.running_var.mean()
        norm.eval()
    folder.mkdir(exist_ok=True)
    torch.save(embedder.state_dict(), folder / "embedding_model.ckpt")
    torch.save(classifier.state_dict(), folder / "classifier.ckpt")
    (folder / "hyperparams.yaml").write_text(HYPERPARAMETERS.format(channels, 3 * channels))
    (folder / "config.json").write_text('{"speechbrain_interface": "EncoderClassifier"}')
    made_up = (f"q{a}{b}" for a, b in itertools.product(string.ascii_lowercase, repeat=2))
    labels = [f"{code}: Language {code}" for code in itertools.islice(made_up, 107)]
    known = {
        20: "en: English",
        35: "hi: Hindi",
        43: "iw: Hebrew",
        45: "jw: Javanese",
        18: "de: German",
    }
    encoder = CategoricalEncoder()
    encoder.update_from_iterable([known.get(index, label) for index, label in enumerate(labels)])
    encoder.save(folder / "label_encoder.txt")
    return run
