"""The norms of `transformers` whose formulas are known, by the names of their classes.

Each model there has its own copy of a norm, and a name says little: T5LayerNorm does not centre, and
Qwen3NextRMSNorm adds 1 to its weight where Qwen3RMSNorm does not. So every class is listed.
"""


def _classes(suffix: str, models: str) -> list[str]:
    return [model + suffix for model in models.split()]


# weight * round(x / rms(x))
LIKE_LLAMA = _classes(
    "RMSNorm",
    """
    AXK1 AXK2 Aimv2 Apertus Apertus1p5Text Arcee AriaText BailingHybrid Bamba BitNet Blt Chameleon Clvp
    Cohere2Moe CohereAsrV2 Cosmos3EdgeText Csm Cwm DeepseekOcr2Text DeepseekOcr2Vision DeepseekV2 DeepseekV3
    DeepseekV32 Deimv2 Dia DiffLlama Doge Dots1 Dots3Note Emu3 Ernie4_5 Ernie4_5_Moe Ernie4_5_VLMoe EuroBert
    Evolla Exaone4 Exaone4_5_ ExaoneMoe FalconH1 FalconMamba Glm Glm4 Glm4Moe Glm4MoeLite Glm4v Glm4vMoe
    Glm4vMoeText Glm5Next Glm5NextText GlmImage GlmMoeDsa GlmOcr Granite Granite4VisionText
    GraniteDoclingText GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared GraniteSWA HYV3 HYV4
    HYV4VL HiggsAudioV2 HunYuanDenseV1 HunYuanMoEV1 HunYuanVL HyperCLOVAX Idefics2 Idefics3 Inkling
    InternVLVision Jamba JetMoe KimiLinear Kolibri1 Kolibri1_1 Laguna Lfm2 Lfm2Moe Lfm3 Lfm3VlVision
    LightOnOcr LiquidCodec Llama Llama4Text LongcatFlash Mamba Mamba2 Mellum MiMoV2Flash MiniCPM3
    MiniCPM5Moe MiniMax MiniMaxM2 Ministral Ministral3 Mistral Mistral3 Mistral4 MistralLarge4 Mixtral
    MllamaText Molmo2 Molmo3 MuseGlimmerAssistant NeuCodec Olmoe Ovis2 PaddleOCR PeAudioEncoder
    PeAudioVideoEncoder PeVideoEncoder Phi3 Phi4Multimodal Pixtral QianfanOCRVision Qwen2 Qwen2Moe Qwen2VL
    Qwen2_5Omni Qwen2_5_VL Qwen3 Qwen3Moe Qwen3OmniMoe Qwen3OmniMoeCode2Wav Qwen3OmniMoeText
    Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen3VLText Sapiens2 SeedOss SmolLM3 SolarOpen TimesFm TimesFm2_5
    UltraVBert Ultrabert UnlimitedOcrText VibeVoice VibeVoiceAcousticTokenizer VibeVoiceAsr VoxtralRealtime
    Xcodec2 Youtu Zamba Zamba2 Zaya
    """,
)
# round(weight * x / rms(x))
LIKE_OLMO2 = _classes(
    "RMSNorm",
    """
    Afmoe Beam DeepseekV4 DiffusionGemma EmbeddingGemma2 Ergo FlexOlmo Flint Gemma3n Gemma4 Gemma4Unified
    GptOss Helium Inkling2 Inkling2Loop KyutaiSpeechToText LaraMini Moshi MuseGlimmer MuseSpark NemotronH
    NemotronH_Omni_ NeoMME Olmo2 Olmo3 OlmoHybrid OpenAIPrivacyFilter
    """,
)
# round((1 + weight) * x / rms(x))
LIKE_GEMMA = _classes(
    "RMSNorm",
    """
    Gemma Gemma2 Gemma3 MiniMaxM3VL MuseGlimmerTextCentered Qwen3Next Qwen3_5 Qwen3_5Moe RecurrentGemma
    Step3p7 T5Gemma T5Gemma2 VaultGemma
    """,
)
# As Llama's, but x is widened twice, so that its gradient has two terms that are each rounded.
LIKE_T5 = [
    "IdeficsRMSNorm",
    *_classes(
        "LayerNorm", "CpmAnt Kosmos2_5 LongT5 MT5 Pix2Struct Pop2Piano SwitchTransformers T5 UMT5 Udop"
    ),
]
# LayerNorm without a bias.
LIKE_COHERE = _classes("LayerNorm", "Cohere Cohere2 Cohere2Moe CohereCompass")
# LayerNorm with round(1 + weight) as its weight.
LIKE_NEMOTRON = ["NemotronLayerNorm1P", "VideoPrismLayerNorm"]
# Subclasses of torch's layers whose own forward has the same formula.
LIKE_THEIR_BASE = ["EsmcLayerNorm", "FalconLinear"]
