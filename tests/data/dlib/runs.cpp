// Trains nets for 4 steps and leaves each trainer's synchronization file, as .sync. The .txt beside it has
// the losses of the next 5 steps on one line, and then the outputs for the first sample of all.
// g++ -std=c++14 runs.cpp -ldlib -lblas -llapack -lpthread && ./a.out
#include <dlib/dnn.h>
using namespace dlib;

double noise(long i) { return std::sin(0.1 * i * i); }

template <class Net, class Solver, class Label>
void run(std::string name, Solver solver, double rate, Label label, bool has_schedule = false) {
    Net net;
    layer<1>(net).layer_details().set_learning_rate_multiplier(0.5);
    // Before a batch norm, a bias's gradient is only rounding, which Adam magnifies into steps that do not repeat.
    if (std::is_same<Solver, adam>::value)
        visit_computational_layers(net, [](con_<3, 3, 3, 1, 1>& l) { l.set_bias_learning_rate_multiplier(0); });
    if (name == "no_bias") visit_computational_layers(net, [](fc_<3, FC_HAS_BIAS>& l) {
        l.disable_bias(), l.set_bias_learning_rate_multiplier(0);
    });
    dnn_trainer<Net, Solver> trainer(net, solver);
    trainer.set_mini_batch_size(8);
    trainer.set_learning_rate(rate);
    trainer.set_iterations_without_progress_threshold(50);
    trainer.set_learning_rate_shrink_factor(0.5);
    if (has_schedule) trainer.set_learning_rate_schedule(linspace(rate, rate / 10, 6));
    std::ofstream out(name + ".txt");
    out.precision(9);
    std::vector<matrix<float>> images(8, matrix<float>(8, 6)), first;
    std::vector<typename Net::training_label_type> labels;
    for (long k = 0; k < 8; ++k) labels.push_back(label(k));
    for (long step = 0, i = 0; step < 9; ++step) {
        for (auto& image : images)
            for (auto& pixel : image) pixel = noise(i++);
        if (!step) first = {images[0]};
        if (step == 4) {
            trainer.get_net().clean();
            serialize(name + ".sync") << trainer;  // as set_synchronization_file does
        }
        trainer.clear_average_loss();
        trainer.train_one_step(images, labels);
        if (step >= 4) out << trainer.get_average_loss() << " ";
    }
    resizable_tensor x;
    trainer.get_net().to_tensor(first.begin(), first.end(), x);
    out << "\n";
    for (float value : net.subnet().forward(x)) out << value << " ";
    out << "\n";
}

using floats = input<matrix<float>>;
template <class S> using block = relu<add_prev1<bn_con<con<3, 3, 3, 1, 1, tag1<S>>>>>;
template <class S> using down = add_prev2<avg_pool<2, 2, 2, 2, skip1<tag2<con<4, 3, 3, 2, 2, tag1<S>>>>>>;
using residual = loss_multiclass_log<fc<3, prelu<down<block<con<3, 3, 3, 1, 1, floats>>>>>>;
using metric = loss_metric<fc_no_bias<4, avg_pool_everything<relu<con<5, 3, 3, 2, 2, floats>>>>>;
using maps = con<1, 3, 3, 1, 1, floats>;

int main() {
    auto thirds = [](long k) { return k % 3; };
    run<residual>("residual_sgd", sgd(0.01, 0.8), 0.02, thirds);
    run<residual>("residual_adam", adam(0.01, 0.8, 0.99), 0.003, thirds);
    run<metric>("metric_sgd", sgd(0.01, 0.8), 0.1, thirds);
    run<metric>("metric_adam", adam(0.01, 0.8, 0.99), 0.003, thirds);
    run<residual>("scheduled", sgd(), 0.02, thirds, true);
    run<loss_multiclass_log<fc<3, floats>>>("no_bias", sgd(), 0.02, thirds);
    run<loss_mean_squared_multioutput<fc<3, floats>>>(
        "squares", sgd(), 0.02, [](long k) { return matrix<float>(ones_matrix<float>(3, 1) * (k % 3)); });
    run<loss_mean_squared_per_pixel<maps>>(
        "pixel_squares", sgd(), 0.02, [](long k) { return matrix<float>(ones_matrix<float>(8, 6) * (k % 3)); });
    run<loss_binary_log_per_pixel<maps>>(
        "pixel_logs", sgd(), 0.02, [](long k) { return matrix<float>(ones_matrix<float>(8, 6) * (k % 2 ? 1 : -1)); });
    run<loss_multibinary_log<fc<3, floats>>>(
        "multibinary", sgd(), 0.02, [](long k) { return std::vector<float>(3, k % 2 ? 1 : -1); });
}
