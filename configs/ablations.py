"""Tables 3 to 10 of the IFR paper in one run, on the same episodes and features.

ifr evaluate --config=ablations --config.data_dir=RECORDS --config.weights_dir=SAVED_RESULTS --workdir=results/ablations
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.base = [f"table{number}" for number in range(3, 11)]
    config.methods = (
        "ifr,url,views_2,views_3,alpha_1e-2,alpha_1e-3,alpha_1e-5,xavier,no_norm,fusion_sum,fusion_average,fusion_max,"
        "no_crop,no_color_jitter,no_grayscale,no_flip,no_views,no_attention_sum,no_attention_average,no_attention_max"
    )
    return config
