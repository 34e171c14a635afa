"""The figures printed in the DGCyTOF paper (PLOS Computational Biology), by data set."""

SCORES = ("F", "ARI", "FMI", "V")
REDUCERS = ("PCA", "FA", "ICA", "Isomap", "UMAP", "t-SNE", "none")

# Table 1
GATED_CELLS = {"CyTOF1": 81_747, "CyTOF2": 104_184}

# Figure 2
NEW_CLUSTERS = {"CyTOF1": 5, "CyTOF2": 6}

# Figure 3, as its text gives it
ROC_AREAS = {"CyTOF1": "0.94 to 1.00", "CyTOF2": "1.00"}

# Table 3, in the order of SCORES
CLASSIFICATION = {
    "CyTOF1": {"DGCyTOF": (0.9921, 0.9924, 0.9932, 0.9822), "DeepCyTOF": (0.9925, 0.992, 0.993, 0.9931)},
    "CyTOF2": {"DGCyTOF": (0.9992, 0.9991, 0.9993, 0.987), "DeepCyTOF": (0.999, 0.9981, 0.9992, 0.986)},
}

# Tables 4 and 5, in the order of REDUCERS
EMBEDDING: dict[str, dict[str, tuple[float | None, ...]]] = {
    "CyTOF1": {
        "seconds": (0.017, 3.618, 0.06, 0.02, 18.806, 94.466, None),
        "NPE": (0.626, 0.633, 0.625, 0.626, 0.462, 0.423, None),
        "retained variance": (0.406, 0.334, None, 0.4061, None, None, None),
    },
    "CyTOF2": {
        "seconds": (0.0253, 0.208, 0.054, 0.021, 16.944, 95.609, None),
        "NPE": (0.536, 0.525, 0.535, 0.536, 0.399, 0.393, None),
        "retained variance": (0.3103, 0.277, None, 0.3103, None, None, None),
    },
}
CLUSTERING = {
    "CyTOF1": {
        "k-means": {
            "F": (0.286, 0.282, 0.288, 0.269, 0.565, 0.507, 0.286),
            "ARI": (0.236, 0.228, 0.236, 0.216, 0.556, 0.483, 0.235),
            "FMI": (0.307, 0.298, 0.307, 0.286, 0.627, 0.563, 0.306),
            "V": (0.494, 0.488, 0.495, 0.477, 0.793, 0.762, 0.494),
        },
        "Gaussian mixture": {
            "F": (0.305, 0.304, 0.505, 0.285, 0.588, 0.502, 0.53),
            "ARI": (0.247, 0.258, 0.436, 0.229, 0.538, 0.493, 0.494),
            "FMI": (0.317, 0.326, 0.544, 0.298, 0.608, 0.573, 0.556),
            "V": (0.497, 0.49, 0.586, 0.481, 0.79, 0.768, 0.704),
        },
        "HDBSCAN": {
            "F": (0.442, 0.451, 0.442, 0.438, 0.924, 0.771, 0.596),
            "ARI": (0.336, 0.349, 0.337, 0.332, 0.915, 0.738, 0.534),
            "FMI": (0.526, 0.531, 0.524, 0.524, 0.925, 0.789, 0.621),
            "V": (0.557, 0.57, 0.552, 0.555, 0.905, 0.85, 0.557),
        },
    },
    "CyTOF2": {
        "k-means": {
            "F": (0.426, 0.421, 0.431, 0.322, 0.59, 0.529, 0.458),
            "ARI": (0.343, 0.33, 0.349, 0.232, 0.54, 0.475, 0.409),
            "FMI": (0.444, 0.431, 0.448, 0.34, 0.637, 0.578, 0.537),
            "V": (0.609, 0.582, 0.611, 0.444, 0.799, 0.744, 0.735),
        },
        "Gaussian mixture": {
            "F": (0.497, 0.446, 0.67, 0.313, 0.626, 0.585, 0.395),
            "ARI": (0.406, 0.353, 0.573, 0.221, 0.577, 0.534, 0.339),
            "FMI": (0.5, 0.453, 0.706, 0.331, 0.665, 0.631, 0.461),
            "V": (0.636, 0.589, 0.69, 0.443, 0.807, 0.785, 0.684),
        },
        "HDBSCAN": {
            "F": (0.669, 0.65, 0.665, 0.56, 0.981, 0.923, 0.684),
            "ARI": (0.573, 0.547, 0.569, 0.417, 0.977, 0.907, 0.601),
            "FMI": (0.696, 0.68, 0.691, 0.616, 0.981, 0.923, 0.696),
            "V": (0.698, 0.657, 0.691, 0.565, 0.952, 0.898, 0.701),
        },
    },
}

# Table 6, before and after calibration, under the names that the public data use
HOMOLOGY = {
    "CyTOF1": {
        "CD11b-_Monocyte_cells": (0.6627, 0.6657),
        "CD11bhi_Monocyte_cells": (0.7261, 0.7261),
        "CD11bmid_Monocyte_cells": (0.6666, 0.6696),
        "CMP_cells": (0.4809, 0.4864),
        "Erythroblast_cells": (0.3733, 0.3756),
        "GMP_cells": (0.5715, 0.5796),
        "HSC_cells": (0.5544, 0.5734),
        "Immature_B_cells": (0.3899, 0.3932),
        "Mature_CD38lo_B_cells": (0.4863, 0.4866),
        "Mature_CD38mid_B_cells": (0.5594, 0.5614),
        "Mature_CD4+_T_cells": (0.5155, 0.517),
        "Mature_CD8+_T_cells": (0.5916, 0.5935),
        "Megakaryocyte_cells": (0.2805, 0.2854),
        "MEP_cells": (0.6374, 0.6492),
        "MPP_cells": (0.4966, 0.5041),
        "Myelocyte_cells": (0.3919, 0.3927),
        "Naive_CD4+_T_cells": (0.6915, 0.6931),
        "Naive_CD8+_T_cells": (0.6891, 0.6907),
        "NK_cells": (0.4645, 0.4656),
        "Plasma_cell_cells": (0.4622, 0.4638),
        "Plasmacytoid_DC_cells": (0.6214, 0.6388),
        "Platelet_cells": (0.4867, 0.5078),
        "Pre-B_I_cells": (0.559, 0.5657),
        "Pre-B_II_cells": (0.5436, 0.5456),
    },
    "CyTOF2": {
        "Basophils": (0.6094, 0.613),
        "CD16-_NK_cells": (0.5474, 0.5481),
        "CD16+_NK_cells": (0.6138, 0.617),
        "CD34+CD38+CD123-_HSPCs": (0.6346, 0.6403),
        "CD34+CD38+CD123+_HSPCs": (0.6658, 0.6992),
        "CD34+CD38lo_HSCs": (0.5879, 0.5942),
        "CD4_T_cells": (0.6095, 0.6096),
        "CD8_T_cells": (0.6247, 0.6249),
        "Mature_B_cells": (0.6806, 0.6806),
        "Monocytes": (0.6925, 0.6926),
        "pDCs": (0.6511, 0.6568),
        "Plasma_B_cells": (0.6055, 0.6148),
        "Pre_B_cells": (0.6462, 0.6475),
        "Pro_B_cells": (0.6837, 0.6914),
    },
}
