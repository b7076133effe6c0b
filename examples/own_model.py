"""Make your own Keras classifier robust, export it, and attack the export."""

import keras

import swat_tf

data = swat_tf.data.load("fashion-mnist-sample")
classifier = keras.Sequential(
    [
        keras.Input(data.input_shape),
        keras.layers.Conv2D(8, 5, strides=3, activation="relu"),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.Flatten(),
        keras.layers.Dense(data.num_classes, activation="softmax"),
    ]
)

model = swat_tf.AdversarialModel(classifier, epsilon=0.1, class_names=data.class_names)
model.compile()
keep_best = keras.callbacks.EarlyStopping("val_robust_accuracy", patience=2, restore_best_weights=True)
model.fit(*data.train, batch_size=128, epochs=2, validation_split=0.05, callbacks=[keep_best], verbose=2)

path = swat_tf.export(model, "saved_models/own_model")
result = swat_tf.evaluate(path, *data.test, epsilon=0.1, attacks="quick", max_examples=200)
print(result)
