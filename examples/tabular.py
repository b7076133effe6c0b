"""A table whose features have their own units, and so their own budgets.

The data is the UCI Wine set (Aeberhard and Forina, CC BY 4.0), which ships with scikit-learn.
"""

import keras
import numpy as np
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

import swat_tf

x, y = load_wine(return_X_y=True, as_frame=True)
x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

# Each measurement may be off by a fifth of its spread, except alcohol, and none can be negative.
epsilon = 0.2 * x_train.std()
epsilon["alcohol"] = 0

# Scaling sits inside the model, so that epsilon stays in the table's units.
scaling = keras.layers.Normalization(mean=x_train.mean().to_numpy(), variance=x_train.var().to_numpy())
classifier = keras.Sequential(
    [keras.Input((13,)), scaling, keras.layers.Dense(32, "relu"), keras.layers.Dense(3)]
)

model = swat_tf.AdversarialModel(classifier, epsilon, bounds=(0, np.inf))
model.compile()
model.fit(x_train, y_train, epochs=30, verbose=0)
result = swat_tf.evaluate(model, x_test, y_test, epsilon=epsilon, attacks="quick")
print(result)
